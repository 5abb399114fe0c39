"""The federated algorithms. Each file has one, with its site half and its server half."""
