"""The numbers that keep the keys of different summaries apart. They are stored: never change or reuse one.

A behaviour's own number is that of its main summary.
"""

# The behaviours.
BEACON, DEAD_SERVER, ROTATION, RECOGNISED_CALLS, BACKGROUND, SWEEP, PORT_SCAN, GUESSING = range(1, 9)
FLOOD, BULK_MAIL, UPLOAD, LONG_CONNECTION, LATERAL_MOVEMENT, DNS_TUNNEL = range(9, 15)
GENERATED_NAMES, DNS_VOLUME, FLOOD_FROM_MANY, FLOOD_OF_PACKETS = range(15, 19)
CHAIN, DNS_BEACON, ICMP_TUNNEL, VOLUMETRIC = range(19, 23)
# All of a site's own rules. It is the last number that a behaviour can have.
SITE_RULES = 31

# What they also count.
SWEEP_ANSWERS, TRIES_AN_HOUR, TRANSFERS, FLOOD_SOURCES, MAIL_NETWORKS, MAIL_AN_HOUR = range(64, 70)
DOWNLOAD, EXISTING_DOMAINS, RELAYED_NAMES, OTHER_CONNECTIONS, PROBED_PORTS = range(70, 75)
LAST_ANSWER, OUTAGE_HOSTS, OUTAGE_NETWORKS, OPEN_CONNECTIONS, SITE_HOSTS, ACCOMPLICES = range(75, 81)
RELAYED_PEERS, FINGERPRINTS, TLS_CLIENTS, DOMAIN_USERS, SHORT_NAMES = range(81, 86)
PROXIED_FLOWS, FLOODED, UDP_PAIRS = range(86, 89)
RULE_WINDOWS = 192

# The signs of roles.
DNS_CLIENTS, DNS_SERVERS, MAIL_CLIENTS, WEB_NETWORKS, PEER_PORTS = range(128, 133)

# The rows of the table of names.
CLAIMS, ADDRESSES, ASKED_NAMES, DOMAINS = range(160, 164)

# The only topic of its table.
ONLY = 0
