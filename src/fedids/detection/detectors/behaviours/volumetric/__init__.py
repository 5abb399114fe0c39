"""A volumetric flood brings more packets or bits a second than a host or a prefix asked for, or usually gets.

`vectors` sorts the packets by kind, `metering` counts them, and `targets` decides what is a flood.
"""

from typing import Any

from fedids.core.addresses import prefix_around
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.volumetric import targets, vectors
from fedids.detection.ingest import events


def _victim(figures: Any, address: str) -> str:
    for _ in range(round(figures[targets.LEVEL])):
        address = prefix_around(address) or address
    return address


def describe(facts: Facts) -> Description:
    figures = facts.figures
    vector = round(figures[targets.VECTOR])
    seconds = max(figures[targets.SECONDS], 1)
    sources = figures[targets.SOURCES]
    bits = 8 * figures[targets.BYTES] / seconds
    packets = figures[targets.PACKETS] / seconds
    floods = round(figures[targets.FLOODS])
    senders = "over 1,000 sources" if sources > 1000 else f"about {sources:,.0f} sources"
    port = f" on UDP port {vector}" if vector in vectors.REFLECTORS else ""
    text = (
        f"{vectors.title_of(vector)} against {_victim(figures, facts.dst_ip)}: {wording.bit_rate(bits)} and "
        f"{wording.rounded(packets)} packets a second for {wording.span(seconds)}, "
        f"from {senders if sources >= 1.5 else 'one source'}{port}"
    )
    if floods > 1:
        text += f"; it is the latest of {floods:,} such floods"
    numbers = {
        "bits_a_second": round(bits),
        "packets_a_second": round(packets),
        "packets": figures[targets.PACKETS],
    }
    title = vectors.title_of(vector)
    return Description(text, numbers=numbers | {"floods": floods}, title=title, about=title)


BEHAVIOUR = Behaviour(
    name="flood",
    title="Flood",
    kind=targets.KIND,
    describe=describe,
    shared=("target", "protocol"),
    flags=events.FAILED,
    teachable=False,
    victim=_victim,
    size=targets.PACKETS,
    scattered=True,
)
