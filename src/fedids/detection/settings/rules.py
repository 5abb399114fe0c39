"""A site's own rule, as it is written: a filter, a key, a distinct value, a count and a window."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedids.core.records import Record
from fedids.detection.incidents.families import HEALTH, INDICATOR, KINDS, LEAD
from fedids.detection.limits import DAY, HOUR
from fedids.detection.settings.values import ONE_OR_MORE, Addresses, Names, Texts, with_known_keys

Part = Literal["source", "destination", "port", "name", "domain"]
"""What a rule can group events by, or count the distinct values of."""

_FAMILIES = tuple(family for family in KINDS if family not in (HEALTH, INDICATOR, LEAD))
_OF_CONNECTIONS = ("protocols", "least_sent", "most_sent", "least_received", "most_received")


def _port_range(given: object) -> object:
    if isinstance(given, list | tuple):
        given = "-".join(map(str, given))
    if found := re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", str(given)):
        low, high = int(found[1]), int(found[2] or found[1])
        if low <= high <= 65535:
            return low, high
    raise ValueError(f'{given!r} is not a port, or a range like "6660-6669"')


def _family(given: str) -> str:
    if given not in _FAMILIES:
        raise ValueError(f"there is no family {given!r}. Choose from: {', '.join(_FAMILIES)}")
    return given


def _title(given: str) -> str:
    if not (given.strip() and given.isprintable() and len(given) <= 80):
        raise ValueError("a rule's name is one line of up to 80 characters")
    return given


_Ports = Annotated[tuple[Annotated[tuple[int, int], BeforeValidator(_port_range)], ...], ONE_OR_MORE]
_Bytes = Annotated[float | None, Field(ge=0, strict=True)]


class Rule(Record):
    """A site's rule. An event must pass every filter that is given, and any value within a filter will do."""

    name: Annotated[str, AfterValidator(_title)]
    event: Literal["connection", "lookup", "handshake", "request"] = "connection"

    tenants: Texts = ()
    sources: Addresses = ()
    except_sources: Addresses = ()
    destinations: Addresses = ()
    except_destinations: Addresses = ()
    ports: _Ports = ()
    except_ports: _Ports = ()
    names: Names = ()
    except_names: Names = ()
    protocols: Annotated[tuple[Literal["tcp", "udp", "icmp"], ...], ONE_OR_MORE] = ()
    direction: Literal["outbound", "inbound", "internal"] | None = None
    state: Literal["answered", "failed"] | None = None
    least_sent: _Bytes = None
    most_sent: _Bytes = None
    least_received: _Bytes = None
    most_received: _Bytes = None

    key: Annotated[tuple[Part, ...], ONE_OR_MORE] = ("source",)
    distinct: Part | None = None
    # Windows count in 32-bit floats, which are exact up to sixteen million.
    count: int = Field(1, ge=1, le=10_000_000, strict=True)
    window: float = Field(HOUR, ge=1, le=7 * DAY, strict=True)
    severity: Literal["low", "medium", "high", "critical"] = "medium"
    family: Annotated[str, AfterValidator(_family)] = "other"

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: object) -> object:
        name = given.get("name") if isinstance(given, dict) else None
        return with_known_keys(given, cls, f"the rule {name!r}" if name else "a rule")

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        """Refuse a rule that could never give a finding."""
        problem = None
        unusable = [name for name in _OF_CONNECTIONS if getattr(self, name) not in (None, ())]
        unusable += ["state"] if self.state and self.event != "lookup" else []
        if self.event != "connection" and unusable:
            problem = f"a {self.event} has no {unusable[0]}"
        if self.distinct in self.key:
            problem = f"distinct is {self.distinct}, which is also in its key"
        for way in ("sent", "received"):
            least, most = getattr(self, f"least_{way}"), getattr(self, f"most_{way}")
            if least is not None and most is not None and least > most:
                problem = f"least_{way} is more than most_{way}"
        if problem:
            raise ValueError(f"in the rule {self.name!r}, {problem}")
        return self
