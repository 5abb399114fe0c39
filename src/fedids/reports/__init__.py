"""What people read: the run report, charts and terminal tables."""
