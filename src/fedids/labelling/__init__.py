"""Training labels from what the behaviours find in a site's own logs."""
