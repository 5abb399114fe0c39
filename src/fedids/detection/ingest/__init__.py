"""From logs to the events that the engine reads."""
