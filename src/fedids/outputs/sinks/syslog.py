"""Sends alerts as RFC 5424 syslog over TCP (RFC 6587) or TLS (RFC 5425), framed by octet counts
or newlines.
"""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from fedids.core.errors import FedidsError
from fedids.detection.incidents.incident import Incident
from fedids.outputs.alerts.fields import PRODUCT, SENSOR
from fedids.outputs.sinks.deadline import Watch, within_deadline
from fedids.outputs.sinks.sink import TIMEOUT, Alerts, Destination, Rejection

_LOCAL4 = 20
_REFUSAL_WAIT = 0.3
_SEVERITY = {"low": 5, "medium": 4, "high": 3, "critical": 2}
_FRAMINGS: dict[str, Callable[[bytes], bytes]] = {
    "framing=octets": lambda message: b"%d %s" % (len(message), message),
    "framing=newline": lambda message: message + b"\n",
}


class SyslogSink:
    """Sends each batch over a connection of its own.

    Syslog has no acknowledgement, and a write to a dead server can succeed. So a batch counts as delivered
    only when the server has read to the end and closed its side cleanly.
    """

    batch = 100
    # With its header, a message stays within the 8,096 bytes that rsyslog takes by default.
    line_bytes = 7900

    def __init__(self, destination: Destination) -> None:
        url = destination.url()
        self._tls = destination.tls(url.scheme.endswith("tls"))
        self._address = (str(url.hostname), url.port or (6514 if self._tls else 514))
        self.name = f"{url.scheme}://{url.netloc}"
        framing = url.query.lower() or "framing=octets"
        if framing not in _FRAMINGS:
            raise FedidsError(f"a syslog URL may end in ?{' or ?'.join(_FRAMINGS)}, and not in ?{url.query}")
        self._frame = _FRAMINGS[framing]

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        self._write(b"".join(self._frame(_message(*alert)) for alert in alerts))
        return {}

    def _write(self, frames: bytes) -> None:
        within_deadline(lambda watch: self._exchange(frames, watch))

    def _exchange(self, frames: bytes, watch: Watch) -> None:
        with socket.create_connection(self._address, TIMEOUT) as connection:
            watch(connection)
            if self._tls is None:
                connection.sendall(frames)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(4096):
                    pass
                return
            with self._tls.wrap_socket(connection, server_hostname=self._address[0]) as secured:
                secured.sendall(frames)
                _require_open(secured)
                # Many servers answer the closing notice by just closing the connection.
                with suppress(ssl.SSLEOFError):
                    secured.unwrap()


def _require_open(secured: ssl.SSLSocket) -> None:
    """Wait briefly for a refusal.

    Under TLS 1.3, a client's certificate is refused only after the handshake.
    """
    secured.settimeout(_REFUSAL_WAIT)
    with suppress(TimeoutError):
        if not secured.recv(4096):
            raise ConnectionError("it closed the connection. Does it want another --client-cert?")
    secured.settimeout(TIMEOUT)


def _message(incident: Incident, line: str) -> bytes:
    priority = _LOCAL4 * 8 + _SEVERITY[incident.severity]
    message = f"<{priority}>1 {datetime.now(UTC).isoformat()} {SENSOR} {PRODUCT} - {incident.family} - {line}"
    return message.encode()
