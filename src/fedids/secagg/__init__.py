"""Secure aggregation: identities, masks, the ring, the upload's layout and sketches."""
