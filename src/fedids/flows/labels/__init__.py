"""Labels flows from a data set's own column, a label file or a sensor's alerts."""
