"""Parses the text of a log's cells into numbers, times and other typed values."""
