"""Every threshold of the behaviours. Strengths are on the scale of `severity`: 1 is medium and 2 is high."""

from collections.abc import Sequence

from fedids.detection.ingest.contacts import DAY, HOUR, MINUTE

# A weaker finding is not reported at all.
LEAST_STRENGTH = 0.5

# What is ordinary here. With this many other users of a service, a finding keeps that share of its strength.
POPULAR = 8
SHARED_SERVICE = ((POPULAR, 0.25), (2, 0.5))
ESTABLISHED_AFTER, ESTABLISHED_SHARE = 7 * DAY, 0.5
# A service is new only to a detector that has watched for this long, and rare only among this many hosts.
NEW_AFTER, NEW_BONUS = DAY, 0.25
RARE_AMONG, RARE_BONUS = 5, 0.25
# Many people's pollers and keep-alives come from a gateway's one address.
GATEWAY_SHARE = 0.5

# Roles.
CLIENTS_OF_A_SERVER = 3
RESOLVER_NETWORKS = 30
GATEWAY_NETWORKS = 400
PEER_TO_PEER_PORTS = 25

# Beacons. A gap is on time within this share of the period, which allows for a jitter of 30%.
JITTER = 0.35
# Of gaps at random about this share is on time. A beacon's share lies this many standard errors above it.
ON_TIME_BY_CHANCE, STANDARD_ERRORS, LEAST_ON_TIME = 0.42, 3.0, 0.6
BEACON_CALLS, BEACON_SPAN = 8, 20 * MINUTE
# Sizes are the same if this share of them lies that near their median.
SAME_SHARE, SAME_SIZE = 0.7, 0.15
# A page in a browser polls for a while. A beacon persists past that with this many calls, or for this long.
A_WHILE, PERSISTENT_CALLS, PERSISTENT_SPAN = 40 * MINUTE, 24, 12 * HOUR
MANY_CALLS = 100
# Software that checks for mail or updates seldom does so more often.
FAST_PERIOD = 2 * MINUTE
ROTATION_SERVERS = 3

# Calls that the model is sure of: their share of those to one service, and their strength.
RECOGNISED_SHARE, RECOGNISED_STRENGTH = 0.6, 1.75
# To a web port, they must be this share, and fall in this many different minutes.
WEB_SHARE, WEB_MINUTES = 0.9, 4

# Calls to a dead server, counted in ten-minute periods in which this share of the calls failed.
DEAD_SHARE = 0.4
DEAD_PERIODS, DEAD_FOR_LONG, DEAD_CALLS = 6, 24, 200

# Scans, within a day. One try in five minutes reaches each of these in three hours or so.
SWEPT_HOSTS, SCANNED_PORTS, FAILED_SHARE = 36, 36, 0.7
LARGE_SCAN = 1000
BACKGROUND_SOURCES = 10

# Password guessing. A try is an answered connection of this many bytes from the client.
TRY_BYTES, TRY_SECONDS = (400, 8000), 2 * MINUTE
TRIES_AN_HOUR, TRIES_A_DAY, TRIES_BEFORE_SUCCESS = 100, 30, 10
# A session after the tries moves this many times the bytes of one, or lasts this long.
SESSION_RATIO, SESSION_SECONDS = 8, 10 * MINUTE

# Floods: flows a minute to one target, and one flow's unanswered packets in all and a second.
FLOOD_FLOWS, ANSWERED_FLOOD_FLOWS = 1000, 3000
FLOOD_PACKETS, FLOOD_RATE = 100_000, 2000

MAIL_SERVERS_AN_HOUR, MAIL_SERVERS_A_DAY = 30, 100

# Bytes to one outside host in a day, with their strength, where it sent back under a tenth as much.
UPLOADS = ((1e10, 2.0), (1e9, 1.0), (5e8, 0.75), (1e8, 0.5))
UPLOAD_RATIO = 10

# Seconds that a connection to the outside stays open, with their strength. An unusual port doubles it.
LONG_CONNECTIONS = ((8 * HOUR, 0.5), (2 * HOUR, 0.25))

# Hosts whose administrative ports a host newly reaches in a day.
ADMINISTERED_HOSTS = 8

# DNS: distinct names under one domain, and the characters that each carries before the domain.
TUNNEL_NAMES, TUNNEL_CHARACTERS, LARGE_TUNNEL = 100, 24, 1000
# Distinct domains that do not exist, in a day.
MISSING_DOMAINS, MANY_MISSING_DOMAINS = 30, 200
# Queries in an hour, and for each other connection of the host.
QUERIES_AN_HOUR, QUERIES_A_CONNECTION = 1000, 20
# That is medium from this many, or from this many times the host's quietest earlier hour.
MANY_QUERIES, QUERIES_RISE = 20_000, 20


def step(value: float, steps: Sequence[tuple[float, float]], otherwise: float = 0.0) -> float:
    """The result of the first step that the value reaches."""
    return next((result for least, result in steps if value >= least), otherwise)
