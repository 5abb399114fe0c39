"""The hash tables that hold every summary: their layout, memory bound and storage."""
