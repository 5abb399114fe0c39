"""What a site does with the shared models that it receives."""
