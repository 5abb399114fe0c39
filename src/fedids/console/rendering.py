"""The console's templates, and the filters that they add to the report's."""

import shlex
import socket
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import is_address
from fedids.detection.peers.name_patterns import NamePattern
from fedids.reports import wording
from fedids.reports.incident_pages import incident_environment
from fedids.reports.sites import gain_in_words

_PROTOCOLS = {
    socket.IPPROTO_ICMP: "icmp",
    socket.IPPROTO_TCP: "tcp",
    socket.IPPROTO_UDP: "udp",
    socket.IPPROTO_ICMPV6: "icmp6",
}


def _ago(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    return "just now" if seconds < 10 else f"{wording.span(seconds)} ago"


def _targets(incident: Incident) -> list[str]:
    """List what an incident's flows went to, by name where one is known."""
    if incident.role != "source":
        return [incident.host] if incident.role == "target" and incident.host else []
    named = {item.peer for item in incident.evidence if item.name}
    peers = [*(item.name or item.peer for item in incident.evidence), *incident.peers]
    return list(dict.fromkeys(peer for peer in peers if peer and peer not in named))


def _is_end(word: str) -> bool:
    """Tell whether a word is an address, a network, a name or a pattern of names."""
    return is_address(word) or NamePattern.parse(word) is not None


_TEMPLATES = incident_environment("fedids.console")
_TEMPLATES.tests.update(end=_is_end)
_TEMPLATES.filters.update(
    ago=_ago,
    targets=_targets,
    protocol=lambda number: _PROTOCOLS.get(number, number),
    gain_in_words=gain_in_words,
    shell=lambda path: shlex.quote(str(path)),
)


def render(template: str, status_code: int = 200, media_type: str = "text/html", **values: Any) -> Response:
    return Response(_TEMPLATES.get_template(template).render(values), status_code, media_type=media_type)
