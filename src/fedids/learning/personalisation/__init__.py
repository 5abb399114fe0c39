"""Fitting the shared model to one site."""
