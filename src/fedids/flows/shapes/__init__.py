"""Cuts text into records, and records into columns of cells.

A shape is a way of writing records, such as CSV, JSON lines or key=value. It knows nothing of what the cells
mean.
"""
