"""Training on one site's own rows."""
