"""How a party that was restored from a backup comes back, without repeating what it has forgotten.

Every backup holds a mark. A keeper or site that finds one answers only with a fresh nonce, until keepers have
signed where their ledgers end, together with that nonce. A coordinator that finds one fetches what it lost.
"""
