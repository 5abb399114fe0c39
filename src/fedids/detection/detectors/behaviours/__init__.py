"""The behaviours are the detectors that work on summaries of traffic. Only one of them needs a model.

Each module has a compiled `observe`, which `fedids.detection.detectors.loops` calls, and a `Behaviour` that
puts its findings into words.
"""

from collections.abc import Mapping

from fedids.detection.detectors.behaviours import (
    background,
    bulk_mail,
    chain,
    flood,
    guessing,
    icmp_tunnel,
    lateral_movement,
    long_connection,
    port_scan,
    sweep,
    upload,
    volumetric,
)
from fedids.detection.detectors.behaviours.behaviour import Behaviour
from fedids.detection.detectors.behaviours.callbacks import (
    beacon,
    dead_server,
    recognised_calls,
    rotation,
    sampled_calls,
)
from fedids.detection.detectors.behaviours.dns import dns_beacon, dns_tunnel, dns_volume, generated_names
from fedids.detection.detectors.behaviours.system_logs import logins, web_attacks

BEHAVIOURS: Mapping[int, Behaviour] = {
    behaviour.kind.topic: behaviour
    for behaviour in (
        background.BEHAVIOUR,
        beacon.BEHAVIOUR,
        bulk_mail.BEHAVIOUR,
        chain.BEHAVIOUR,
        dns_beacon.BEHAVIOUR,
        dead_server.BEHAVIOUR,
        dns_tunnel.BEHAVIOUR,
        dns_volume.BEHAVIOUR,
        *flood.BEHAVIOURS,
        generated_names.BEHAVIOUR,
        guessing.BEHAVIOUR,
        icmp_tunnel.BEHAVIOUR,
        lateral_movement.BEHAVIOUR,
        *logins.BEHAVIOURS,
        long_connection.BEHAVIOUR,
        port_scan.BEHAVIOUR,
        recognised_calls.BEHAVIOUR,
        rotation.BEHAVIOUR,
        sampled_calls.BEHAVIOUR,
        sweep.BEHAVIOUR,
        upload.BEHAVIOUR,
        volumetric.BEHAVIOUR,
        *web_attacks.BEHAVIOURS,
    )
}
