"""The public data sets, and their downloads."""
