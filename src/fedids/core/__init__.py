"""Errors, canonical records and stored files, for every other package."""
