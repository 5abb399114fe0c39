"""Giving flows their labels, from a data set, a label file or a sensor's alerts."""
