"""Differential privacy, and the least that settings must do to hide an update."""
