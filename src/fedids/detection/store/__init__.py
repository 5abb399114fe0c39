"""The state folder's SQLite database, with its migrations and its recovery."""
