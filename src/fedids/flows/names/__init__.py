"""Reads the names that hosts use, from DNS lookups, TLS handshakes, web requests and DHCP leases."""
