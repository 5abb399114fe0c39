"""Checking a set-up, backing it up and restoring it."""
