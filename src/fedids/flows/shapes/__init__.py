"""Bytes to records, and records to columns of cells. A shape knows nothing of what the cells mean."""
