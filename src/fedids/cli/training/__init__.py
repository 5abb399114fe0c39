"""The commands that read flows, train models and measure them."""
