"""One federated algorithm a file, with its site half and its server half."""
