"""Running the coordinator, keepers and sites as long-lived services."""
