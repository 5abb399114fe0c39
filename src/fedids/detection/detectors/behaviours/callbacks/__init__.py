"""The behaviours of a host that keeps connecting to its command server."""
