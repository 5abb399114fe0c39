"""Differential privacy, and the limits on settings that keep an update hidden."""
