"""Local training, strategies, privacy and personalisation. Only `loop` and what calls it import JAX."""
