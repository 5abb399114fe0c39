"""The console's pages. Each module holds the routes of one topic."""
