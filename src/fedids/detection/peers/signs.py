"""The bits of an event's `signs`, which say what is known of its peer. They are stored: never change one."""

# What the lists say of a name. One that is named but neither well known nor unknown is among the first
# million, or is not public at all.
NAMED, WELL_KNOWN, UNKNOWN = 1 << 0, 1 << 1, 1 << 2
TENANT = 1 << 3  # it lies under a domain in which anybody can get a name
OPEN_SITE = 1 << 4  # it is well known, but anybody can keep files there
ADDRESS_CHECK = 1 << 5  # it tells a client its own public address
NOT_PUBLIC = 1 << 6
OF_THE_NAME = (1 << 7) - 1

# What a handshake, a request or a lookup showed.
BARE = 1 << 7  # the client sent no name, or an address in its place
PLAIN = 1 << 8  # the name stood in an unencrypted request
PROXIED = 1 << 9
POSTED, PROGRAM = 1 << 10, 1 << 11
SELF_SIGNED, WRONG_CERTIFICATE = 1 << 12, 1 << 13
ASKS_FOR_DATA = 1 << 14  # the lookup's type can carry more than an address
MIDSTREAM = 1 << 15  # the sensor did not see this TCP connection begin

# What the host's other traffic shows.
NEVER_LOOKED_UP = 1 << 16
UNRESOLVED = 1 << 29  # the same, except that it may have been looked up before the log began
DISPUTED = 1 << 17  # the name is only claimed, so the peer is its address
FALSE_NAME = 1 << 18  # and the evidence against it is good
VENDOR = 1 << 19  # the address is in a vendor's own service range
IN_USE = 1 << 20  # the host connects to the domain of this lookup, or that leads to home addresses
FIRST_IN_HOUR = 1 << 21  # it is the host's first use of the domain in this hour
LATE = 1 << 22  # this handshake or request was read after its flow
MANY_NAMES = 1 << 23  # its conversation changes names from call to call
CHAINED = 1 << 24

# What the site's other traffic shows.
RARE_CLIENT = 1 << 25
RELAYED = 1 << 26  # a proxy or a resolver does this for a client
RESOLVED_HERE = 1 << 27  # some host has looked up a name that gave its address
KNOWN_HERE = 1 << 28  # and that name was not unknown

STRANGER = UNKNOWN | NEVER_LOOKED_UP | FALSE_NAME
"""With any of these, ordinary software is an unlikely explanation."""
