"""The roles of a federation, their messages and the round loop."""
