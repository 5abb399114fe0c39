"""Finding the files that a path names, and reading their bytes."""
