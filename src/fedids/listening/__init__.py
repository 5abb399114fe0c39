"""Listens to routers, and turns their NetFlow, IPFIX and sFlow datagrams into batches of flows.

For each port, a `receiver` process checks and counts the datagrams, and has pmacct (the `collector`) decode
them. A `listener` in the detector's process turns pmacct's text into flows.
"""
