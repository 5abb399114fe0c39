"""What people read after a run: the report, its charts and the closing table."""
