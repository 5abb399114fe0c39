"""The summaries that the engine keeps, and the tables that hold them."""
