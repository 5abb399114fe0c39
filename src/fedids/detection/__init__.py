"""The detector, which turns a site's logs into a few explained incidents.

`run` is the entry point, and `engine` ties the steps together. Nothing here imports JAX or blocks traffic.
"""
