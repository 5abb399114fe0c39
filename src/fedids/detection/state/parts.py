"""The named parts that add up to a score.

Compiled code holds a set of them as bits, in the order of `Weights`.
"""

from fedids.core.compiled import inlined
from fedids.detection.ingest.events import Record
from fedids.detection.thresholds import Weights

_NAMES = tuple(Weights.model_fields)
_COUNT = len(_NAMES)


def _bits(names: str) -> list[int]:
    return [1 << _NAMES.index(name) for name in names.split()]


REGULAR, BURST, SAME_SIZE, MANY_CALLS, PERSISTENT = _bits("regular burst same_size many_calls persistent")
NO_TIMER, FAST, RELENTLESS, ROTATION = _bits("no_timer fast relentless rotation")
UNUSUAL_PORT, PERSISTENT_PORT, STAYS_OPEN = _bits("unusual_port persistent_port stays_open")
UNKNOWN_NAME, FALSE_NAME, NEVER_LOOKED_UP = _bits("unknown_name false_name never_looked_up")
NO_SERVER_NAME, SELF_SIGNED, RARE_CLIENT = _bits("no_server_name self_signed rare_client")
PROGRAM, CHAIN, BARE_ADDRESS, POSTED = _bits("program chain bare_address posted")
ADDRESS_CHECK, SEVERAL_PEERS, CARRIES_DATA = _bits("address_check several_peers carries_data")


@inlined
def score(thresholds: Record, parts: int) -> float:
    """Add up the weights of a set of parts."""
    total, place = 0.0, 0
    while parts >> place and place < _COUNT:
        total += thresholds.weights[place] * (parts >> place & 1)
        place += 1
    return total


def named(parts: int, weights: Weights) -> dict[str, float]:
    """Return the name and the weight of each of these parts, the heaviest first."""
    found = ((name, getattr(weights, name)) for place, name in enumerate(_NAMES) if parts >> place & 1)
    return dict(sorted((part for part in found if part[1]), key=lambda part: -part[1]))
