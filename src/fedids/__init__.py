"""Federated network intrusion detection."""
