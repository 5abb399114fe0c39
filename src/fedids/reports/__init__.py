"""What people read: a run's report, an incident's ticket, and results for the terminal."""
