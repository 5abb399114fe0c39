"""Local training, strategies, DP-SGD and personalisation. Only `compiled` and `loop` import JAX."""
