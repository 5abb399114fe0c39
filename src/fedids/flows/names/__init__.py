"""The names that hosts use: in DNS lookups, TLS handshakes, web requests and DHCP leases."""
