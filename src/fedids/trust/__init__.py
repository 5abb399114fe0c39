"""Identities, masking, screening, and the ledger with its contracts."""
