"""Finds the files that a path names, and reads their bytes."""
