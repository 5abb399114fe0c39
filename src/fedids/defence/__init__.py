"""The defence against poisoning: checks, reputation and robust rules."""
