"""The detector's fixed figures. Those that a site may change are in `fedids.detection.thresholds`.

Strengths are on the scale of `severity`: 1 is medium and 2 is high.
"""

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# No finding is weaker than this, whatever its context.
LEAST_STRENGTH = 0.5
# A record may come this much later than others of its sensor, and still meet all that it would have met.
ALLOWANCE = 6 * HOUR
# A host's log and a sensor may differ by this many seconds about one moment.
CLOCKS_APART = 2.0

# Incidents. The pause is well over an hour, or an hourly job that runs late would open a new one each time.
LONGEST_PAUSE = 2 * HOUR
# The Internet's failed guesses and probes share one incident for this many days.
BACKGROUND_DAYS = 7
# Places are kept free for outside sources of this strength.
STRONG = 2.0
# A home source with fewer flows than this, and none of them answered, may be forged.
REAL_SOURCE = 3

# A host's use of a service is remembered for the first time, and counts for the second.
USE_LASTS, USERS_WINDOW = 30 * DAY, 8 * DAY
# A service that has been used for this long is established, unless a site says otherwise.
ESTABLISHED_AFTER = 7 * DAY
ROLE_LASTS = 14 * DAY
# A conversation is remembered for this long after its only call, or after the latest of several.
ONE_CALL_LASTS, CALLS_LAST = DAY, 3 * DAY
# `fedids traffic` shows this many whole days, besides the present one.
REMEMBERED_DAYS = 7
# A host's name for an address is remembered for this long after its latest use.
NAME_LASTS = DAY
# The longest name that is remembered whole, and so the longest that sites share.
NAME_BYTES = 104

# A model errs on single flows all day, so its findings count in full only from this many to one peer.
FLOWS_TO_A_PEER, MANY_FLOWS = 5, 100
