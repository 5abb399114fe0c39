"""Where incidents go: alert formats, sinks and metrics."""
