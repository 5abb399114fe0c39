"""The commands that run a detector and work with its incidents."""
