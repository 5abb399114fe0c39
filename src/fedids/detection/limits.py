"""Every threshold of the behaviours. Strengths are on the scale of `severity`: 1 is medium and 2 is high."""

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# No finding is weaker than this, whatever its context.
LEAST_STRENGTH = 0.5
# A medium finding that has gone on for this long is one step more severe.
CHRONIC_AFTER = 14 * DAY
# A record may come this much later than others of its sensor, and still meet all that it would have met.
ALLOWANCE = 6 * HOUR

# Incidents. The pause is well over an hour, or an hourly job that runs late would open a new one each time.
LONGEST_PAUSE = 2 * HOUR
# Places are kept free for outside sources of this strength.
STRONG = 2.0
# A home source with fewer flows than this, and none of them answered, may be forged.
REAL_SOURCE = 3

# What is ordinary here. A host's use of a service is remembered for the first time, and counts for the second.
USE_LASTS, USERS_WINDOW = 30 * DAY, 8 * DAY
# A service is popular if this many other hosts, and this share of the site, use it without the behaviour.
POPULAR_AMONG, POPULAR_SHARE = 2, 0.005
ESTABLISHED_AFTER = 7 * DAY
# A service is new only to a detector that has watched for this long, and rare only among this many hosts.
NEW_AFTER, NEW_BONUS = DAY, 0.25
RARE_AMONG, RARE_BONUS = 5, 0.25

# Roles. Each needs this many distinct clients or peers, in this many hours or ten-minute periods.
CLIENTS_OF_A_SERVER, SERVER_HOURS, LEAST_MAIL_BYTES = 5, 3, 1000
RESOLVER_NETWORKS, RESOLVER_HOURS = 30, 6
GATEWAY_NETWORKS, GATEWAY_HOURS = 400, 2
PEER_PORTS, PEER_PERIODS = 25, 3
ROLE_LASTS = 14 * DAY
# Until then, from this many clients or peers on, each explains this many servers or failures, or queries.
LEAST_CLIENTS, EXPLAINED_BY_A_CLIENT, QUERIES_FOR_A_CLIENT = 3, 20, 500

# A conversation is remembered for this long after its only call, or after the latest of several.
ONE_CALL_LASTS, CALLS_LAST = DAY, 3 * DAY

# Beacons. A gap is on time within this share of the period, which allows for a jitter of 30%.
JITTER = 0.35
# Of gaps at random about this share is on time. A beacon's share lies this many standard errors above it.
ON_TIME_BY_CHANCE, STANDARD_ERRORS, LEAST_ON_TIME = 0.42, 3.0, 0.6
# Each call is another chance to look regular. So a rhythm that begins late needs this many more for each
# call, up to a most, unless this share of its gaps on time lies within half the jitter.
ERRORS_A_CALL, MOST_STANDARD_ERRORS, CROWDED = 0.075, 4.5, 0.8
BEACON_CALLS, BEACON_SPAN = 8, 20 * MINUTE
# Sizes are the same if this share of them lies that near their median.
SAME_SHARE, SAME_SIZE = 0.7, 0.15
# A page in a browser polls for a while. A beacon persists past that with this many calls, or for this long.
A_WHILE, PERSISTENT_CALLS, PERSISTENT_SPAN = 40 * MINUTE, 24, 12 * HOUR
MANY_CALLS = 100
# Software that checks for mail or updates seldom does so more often.
FAST_PERIOD = 2 * MINUTE
# Calls in rotation go to this many networks, of which none gets more than this share.
ROTATION_SERVERS, ROTATION_SHARE = 3, 0.6
# An ordinary ping's packets have at most this many bytes.
PING_BYTES = 128

# A model errs on single flows all day, so its findings count in full only from this many to one peer.
FLOWS_TO_A_PEER, MANY_FLOWS = 5, 100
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
# Time and name servers are handed out from pools, in which many are down.
POOLED_HOSTS = 200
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

# Hosts whose administrative ports a host newly reaches in a day, and the clients that such a host may have.
ADMINISTERED_HOSTS, FEW_CLIENTS = 8, 4

# DNS: distinct names under one domain, and the characters that each carries before the domain.
TUNNEL_NAMES, TUNNEL_CHARACTERS, LARGE_TUNNEL = 100, 24, 1000
# Distinct domains that do not exist, in a day.
MISSING_DOMAINS, MANY_MISSING_DOMAINS = 30, 200
# Queries in an hour, and for each other connection of the host.
QUERIES_AN_HOUR, QUERIES_A_CONNECTION = 1000, 20
# That is medium from this many, or from this many times the host's quietest earlier hour.
MANY_QUERIES, QUERIES_RISE = 20_000, 20
