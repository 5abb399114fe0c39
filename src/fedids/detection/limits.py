"""The detector's fixed limits. Those that a site may change are in `fedids.detection.thresholds`.

Times are in seconds. Strengths are on the scale of severities, where 1 is medium and 2 is high.
"""

# These are floats, unlike those in `core`, since Numba compiles a function anew for each type of argument.
MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# No finding is weaker than this, whatever its context.
LEAST_STRENGTH = 0.5
# A record may arrive this much later than others of its sensor, and still find its summaries intact.
ALLOWANCE = 6 * HOUR
# A host's log and a sensor may differ by this many seconds about one moment.
CLOCKS_APART = 2.0

# Flows that were scored alone open a new incident after this pause. It is well over an hour, or an hourly job
# that runs late would open one each time.
LONGEST_PAUSE = 2 * HOUR
# The Internet's failed guesses and probes share one incident for this many days.
BACKGROUND_DAYS = 7
# A finding of this strength is urgent. Its source gets its own incident where weaker ones would share one.
STRONG = 2.0
# A home source with fewer flows than this, and none of them answered, may be forged.
REAL_SOURCE = 3

# A host's use of a service is remembered for `USE_LASTS`, and makes it a user for `USERS_WINDOW`.
USE_LASTS, USERS_WINDOW = 30 * DAY, 8 * DAY
# A service that has been used for this long is established, unless a site says otherwise.
ESTABLISHED_AFTER = 7 * DAY
ROLE_LASTS = 14 * DAY
# A conversation with one call is remembered for `ONE_CALL_LASTS`, and one with more for `CALLS_LAST`.
ONE_CALL_LASTS, CALLS_LAST = DAY, 3 * DAY
# `fedids traffic` shows this many whole days, besides the present one.
REMEMBERED_DAYS = 7
# A host's name for an address is remembered for this long after its latest use.
NAME_LASTS = DAY
# Names of up to this many bytes are kept whole, and only those are shared with other sites.
NAME_BYTES = 104

# A model errs on single flows all day. Its findings count in full only from `FLOWS_TO_A_PEER` flows to one
# peer, and rise a step at `MANY_FLOWS`.
FLOWS_TO_A_PEER, MANY_FLOWS = 5, 100
