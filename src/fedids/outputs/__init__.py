"""Sends incidents to other systems. It has the alert formats, their sinks, metrics and response."""
