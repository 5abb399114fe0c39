"""The `Sink` interface, the errors that a sink may raise, and the `Destination` from which one is made."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import SplitResult, urlsplit

from fedids.core.errors import FedidsError
from fedids.detection.incidents.incident import Incident

TIMEOUT = 10.0

Alerts = Sequence[tuple[Incident, str]]


class Rejection(OSError):
    """The receiver refused this alert, but may take others.

    `lasting` says that it blamed the alert itself.
    """

    def __init__(self, reason: str, *, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class Busy(OSError):
    """The receiver asks to be left alone for some seconds."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(reason)
        self.seconds = seconds


class Sink(Protocol):
    """Sends alerts to one receiver.

    If the receiver cuts off long lines, the sink also has `line_bytes`, and alerts are shortened to that
    size.
    """

    name: str
    batch: int

    def send(self, alerts: Alerts) -> Mapping[str, Rejection]:
        """Send at most `batch` alerts. Once the receiver has taken them, return the refused ones by id.

        Raise `OSError` if the receiver itself fails, or takes longer than the deadline.
        """


@dataclass(frozen=True)
class Destination:
    """Where alerts go. `to` is "-", a file or a URL. Without `ca_file`, TLS trusts the
    system's authorities.
    """

    to: str = "-"
    ca_file: Path | None = None
    client_cert: Path | None = None

    def url(self) -> SplitResult:
        try:
            url = urlsplit(self.to)
            if url.port == 0 or not (url.hostname or "").encode("idna"):
                raise ValueError("it needs a host, and a port other than 0")
        except ValueError as error:
            raise FedidsError(f"the address to send to is not a valid URL ({error})") from error
        if url.username is not None:
            raise FedidsError(
                "every user of this machine can read a password in a command's URL. "
                "Put the whole header value in FEDIDS_HTTP_AUTHORIZATION instead."
            )
        return url

    def tls(self, wanted: bool) -> ssl.SSLContext | None:
        if not wanted:
            if self.ca_file or self.client_cert:
                raise FedidsError("a certificate was given, but the URL is not syslog+tls:// or https://")
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.client_cert:
                context.load_cert_chain(self.client_cert)
        except OSError as error:
            files = " or ".join(str(file) for file in (self.ca_file, self.client_cert) if file)
            raise FedidsError(f"cannot load {files} as PEM: {error.strerror}") from error
        return context
