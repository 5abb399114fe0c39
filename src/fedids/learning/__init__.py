"""Local training, strategies, DP-SGD and personalisation. Only `xla` and `loop` import JAX."""
