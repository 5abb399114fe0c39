"""Synthetic traffic for the demo and for tests."""
