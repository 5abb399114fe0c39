"""Listening to routers: NetFlow, IPFIX and sFlow datagrams in, and batches of flows out.

For each port a `receiver` process checks the datagrams, counts them and has pmacct decode them. A `listener`
in the detector's process turns its text into flows.
"""
