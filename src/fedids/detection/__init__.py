"""From a site's logs to a few explained incidents in its SIEM. Nothing here imports JAX or blocks traffic."""
