"""Turns incidents into actions, such as blocking an address, that expire.

`proposals` says which actions an incident calls for, and `guards` rules some out. A person or the `policy`
approves them, `decisions` records that in the `store`, and `enforcers` carry them out. `responder` ties these
together.
"""
