"""Reading what is new in logs, and turning their rows into the events that the engine takes."""
