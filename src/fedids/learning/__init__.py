"""Local training, strategies, privacy and personalisation. Only `loop`, `descent` and their callers import JAX."""
