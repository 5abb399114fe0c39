"""The summaries that the engine keeps of the traffic.

Each module has a table's row and the code that updates it.
"""
