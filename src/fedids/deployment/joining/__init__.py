"""Founding a federation, joining it, and changing its members."""
