"""The behaviours that show in a host's DNS queries."""
