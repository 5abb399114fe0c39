"""The bits of an event's `signs`, which say what is known of its peer.

They are stored, so never change one.
"""

import numpy as np
from numpy.typing import NDArray

# These say what the lists know of a name. A name that is neither WELL_KNOWN nor UNKNOWN is among the million
# most popular, is a customer's at a well-known service, or is not public at all.
NAMED, WELL_KNOWN, UNKNOWN = 1 << 0, 1 << 1, 1 << 2
TENANT = 1 << 3  # it lies under a domain in which anybody can get a name
HOSTED = 1 << 4  # that platform chooses the name's addresses, and its tenant does not
OPEN_SITE = 1 << 5  # anybody can keep files there, and attackers are known to
ADDRESS_CHECK = 1 << 6  # it tells a client its own public address
NOT_PUBLIC = 1 << 7
OF_THE_NAME = (1 << 8) - 1

# These come from a handshake, a request, a lookup or a flow.
BARE = 1 << 8  # the client sent no name, or an address in its place
PLAIN = 1 << 9  # it was an unencrypted request
PROXIED = 1 << 10
POSTED, PROGRAM = 1 << 11, 1 << 12
SELF_SIGNED, WRONG_CERTIFICATE = 1 << 13, 1 << 14
ASKS_FOR_DATA = 1 << 15  # the lookup's type can carry more than an address
MIDSTREAM = 1 << 16  # the sensor did not see this TCP connection begin

# These come from the host's other traffic.
UNRESOLVED = 1 << 17  # the host looks up its other peers, but the log has no lookup of this one
NEVER_LOOKED_UP = 1 << 18  # it is UNRESOLVED, and no lookup from before the log began can explain that
DISPUTED = 1 << 19  # other evidence speaks against the name, so the peer is its address
FALSE_NAME = 1 << 20  # it is DISPUTED on good evidence
VENDOR = 1 << 21  # the address is in a vendor's own service range
IN_USE = 1 << 22  # the host connects to the domain of this lookup, or that leads to home addresses
FIRST_IN_HOUR = 1 << 23  # it is the host's first use of the domain in this hour
LATE = 1 << 24  # this handshake or request was read after its flow
MANY_NAMES = 1 << 25  # its conversation changes names from call to call
CHAINED = 1 << 26  # its conversation began amid a chain of signs

# These come from the site's other traffic.
RARE_CLIENT = 1 << 27
RELAYED = 1 << 28  # a proxy or a resolver does this for a client
RESOLVED_HERE = 1 << 29  # some host has looked up a name that gave its address
KNOWN_HERE = 1 << 30  # the name in that lookup was a known one, or may be an alias of one
LOOKED_UP = 1 << 31  # the host's own lookup of this very name gave this address

UNFAMILIAR = UNKNOWN | NEVER_LOOKED_UP | FALSE_NAME
"""With any of these, ordinary software is an unlikely explanation."""
ANONYMOUS = BARE | SELF_SIGNED
"""With either of these, the peer has shown no identity, as every site that people visit does."""


def is_doubtful(bits: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Return whether each event's name, lookup or handshake tells against its peer. A model may read this."""
    return np.asarray((bits & (UNFAMILIAR | ANONYMOUS) > 0) & (bits & (WELL_KNOWN | VENDOR) == 0))
