"""The console's templates, and the filters that they add to the report's."""

import shlex
import socket
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from fedids.console import pictures
from fedids.detection.incidents import Incident
from fedids.detection.incidents.descriptions import description_of, details_of
from fedids.reports import wording
from fedids.reports.pages import environment
from fedids.reports.sites import gain_in_words

_PROTOCOLS = {
    socket.IPPROTO_ICMP: "icmp",
    socket.IPPROTO_TCP: "tcp",
    socket.IPPROTO_UDP: "udp",
    socket.IPPROTO_ICMPV6: "icmp6",
}


def _moment(time: datetime | None, seconds: bool = True) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M{':%S' * seconds}}" if time else wording.MISSING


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


_TEMPLATES = environment("fedids.console")
_TEMPLATES.filters.update(
    moment=_moment,
    minute=lambda time: _moment(time, seconds=False),
    ago=_ago,
    targets=_targets,
    description=description_of,
    details=details_of,
    protocol=lambda number: _PROTOCOLS.get(number, number),
    gain_in_words=gain_in_words,
    shell=lambda path: shlex.quote(str(path)),
    picture=pictures.picture_of,
    axis=pictures.TimeAxis.around,
)


def render(template: str, status_code: int = 200, media_type: str = "text/html", **values: Any) -> Response:
    return Response(_TEMPLATES.get_template(template).render(values), status_code, media_type=media_type)
