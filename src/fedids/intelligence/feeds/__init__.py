"""Reading an operator's threat intelligence files, and matching traffic against them."""
