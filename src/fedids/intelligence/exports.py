"""Writes indicators in the forms that other tools load. Each indicator must have an address or a name."""

import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from fedids.core.times import in_words
from fedids.detection.incidents.families import KINDS
from fedids.intelligence.exchange.listings import WINDOW_HOURS
from fedids.intelligence.indicators import Listed

_NAMESPACE = uuid.UUID("5b0f6f0e-3c1d-4b53-9a57-8e6f2d7c41a9")
# All versions of a STIX object must share one `created`, and a site does not keep when a listing began.
_CREATED = datetime(1970, 1, 1, tzinfo=UTC)
_WINDOW = timedelta(hours=WINDOW_HOURS)


def to_stix(indicators: Sequence[Listed], now: datetime) -> str:
    """Return a STIX 2.1 bundle. A subject keeps its id, so a platform takes a renewal as a new version."""
    from stix2 import v21

    objects = []
    for listed in indicators:
        kind = "ipv6-addr" if ":" in str(listed.address) else "ipv4-addr"
        kind = "domain-name" if listed.name else kind
        name = uuid.uuid5(_NAMESPACE, str(listed.subject))
        techniques = sorted({t.id for family in listed.families if (t := KINDS[family].technique)})
        objects.append(
            v21.Indicator(
                # The standard asks for version 4 here.
                id=f"indicator--{uuid.UUID(bytes=name.bytes, version=4)}",
                created=_CREATED,
                modified=_version(listed),
                name=f"{listed.subject}, seen at {len(listed.sites)} sites",
                # The bundle leaves the federation, so it does not say which sites have met the attacker.
                description=f"{len(listed.sites)} sites reported it ({', '.join(listed.families)}).",
                indicator_types=["malicious-activity"],
                labels=list(listed.families),
                pattern=f"[{kind}:value = '{listed.subject}']",
                pattern_type="stix",
                valid_from=listed.expires - _WINDOW,
                valid_until=listed.expires,
                external_references=[{"source_name": "mitre-attack", "external_id": id} for id in techniques],
                object_marking_refs=[v21.TLP_AMBER.id],
            )
        )
    return f"{v21.Bundle(objects=[v21.TLP_AMBER, *objects]).serialize(indent=2)}\n"


def _version(listed: Listed) -> datetime:
    """Return a STIX `modified` time that rises whenever the indicator changes.

    It is the hour of the latest sighting, plus seconds for a later expiry and a millisecond for each witness.
    """
    renewed = (listed.expires + _WINDOW - listed.seen) // timedelta(hours=1)
    return listed.seen + timedelta(seconds=renewed, milliseconds=len(listed.sites))


def to_nftables(indicators: Sequence[Listed], now: datetime) -> str:
    """Return a script with two sets and no rule.

    Loading it replaces the sets' elements, and leaves rules alone.
    """
    lines = [
        f"# Listed addresses at {in_words(now)}. Load this at once: timeouts count from loading.",
        "# It blocks nothing until a rule of yours names a set.",
        "add table inet fedids",
    ]
    for version in (4, 6):
        name = f"inet fedids listed{version}"
        lines += [f"add set {name} {{ type ipv{version}_addr; flags timeout; }}", f"flush set {name}"]
        for listed in indicators:
            # nftables reads a timeout of zero as "never".
            seconds = int((listed.expires - now).total_seconds())
            if seconds > 0 and listed.address and (":" in listed.address) == (version == 6):
                lines.append(f"add element {name} {{ {listed.address} timeout {seconds}s }}")
    return "\n".join([*lines, ""])


EXPORTS: dict[str, Callable[[Sequence[Listed], datetime], str]] = {"stix": to_stix, "nftables": to_nftables}
