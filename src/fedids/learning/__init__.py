"""Local training, strategies, DP-SGD and personalisation. Only `descent` and its users import JAX."""
