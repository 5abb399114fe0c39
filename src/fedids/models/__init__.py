"""The networks, the model file, and scoring. Nothing here imports JAX."""
