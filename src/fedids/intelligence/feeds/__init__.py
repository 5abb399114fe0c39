"""Reads an operator's threat intelligence files, and matches traffic against them."""
