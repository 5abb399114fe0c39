"""What compromised hosts do, by looking back over the last days' traffic. Only one needs a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from fedids.core.memory import between_steps
from fedids.detection.detector import Batch, Finding
from fedids.detection.detectors.behaviours import (
    background,
    beacon,
    bulk_mail,
    dead_server,
    dns_tunnel,
    dns_volume,
    flood,
    generated_names,
    guessing,
    lateral_movement,
    long_connection,
    port_scan,
    recognised_calls,
    rotation,
    sweep,
    upload,
)
from fedids.detection.limits import LEAST_STRENGTH
from fedids.detection.sharing import side_by_side
from fedids.detection.traffic import Traffic

BEHAVIOURS: Mapping[str, Callable[[Traffic], Iterable[Finding]]] = {
    "beacon": beacon.find,
    "dead-server": dead_server.find,
    "rotation": rotation.find,
    "recognised-calls": recognised_calls.find,
    "background": background.find,
    "sweep": sweep.find,
    "port-scan": port_scan.find,
    "guessing": guessing.find,
    "flood": flood.find,
    "bulk-mail": bulk_mail.find,
    "upload": upload.find,
    "long-connection": long_connection.find,
    "lateral-movement": lateral_movement.find,
    "dns-tunnel": dns_tunnel.find,
    "generated-names": generated_names.find,
    "dns-volume": dns_volume.find,
}


def behaviours(batch: Batch) -> Iterator[Finding]:
    if (traffic := batch.recent) is None:
        return

    def reported(name: str) -> list[Finding]:
        between_steps()
        found = BEHAVIOURS[name](traffic)
        return [replace(one, detector=name) for one in found if one.strength >= LEAST_STRENGTH]

    # Beacons may mark a service as suspect. The others change nothing, so they can run at once.
    first, *others = BEHAVIOURS
    yield from reported(first)
    yield from chain(*side_by_side(reported, others, traffic.threads))
