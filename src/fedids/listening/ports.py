"""Parses the ports to listen on, and the list of exporters that may send to them."""

import errno
import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from fedids.core.addresses import number_of, parse_address, require_network
from fedids.core.errors import FedidsError

# The kernel grants no more than net.core.rmem_max of this.
SOCKET_BYTES = 8 << 20

_USUAL_PORTS = {"netflow": 2055, "ipfix": 4739, "sflow": 6343}
# One slash is accepted too, since a `Path` merges the two.
_URL = re.compile(rf"(?is)({'|'.join(_USUAL_PORTS)}):(?://?|$)(.*)")


def is_url(source: Path | str) -> bool:
    return bool(_URL.match(str(source)))


class Exporters:
    """The senders that are accepted, each written as ADDRESS[/BITS][=RATE]. An empty list accepts all."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.texts = list(texts)
        self.addresses: list[str] = []
        """The exporters that are listed by their own address."""
        self._rates: dict[int, dict[int, int]] = {} if texts else {128: {0: 1}}
        for text in texts:
            written, has_rate, rate = text.partition("=")
            try:
                network = require_network(written)
                if has_rate and not 1 <= int(rate) < 2**32:
                    raise ValueError(rate)
            except ValueError:
                raise FedidsError(
                    f"{text!r} is not an exporter. Write an address or a network, with an optional rate: "
                    "192.0.2.1, 192.0.2.0/28 or 192.0.2.1=1000"
                ) from None
            first, host_bits = str(network.network_address), network.max_prefixlen - network.prefixlen
            self._rates.setdefault(host_bits, {})[number_of(first) >> host_bits] = int(rate or 1)
            if not host_bits:
                self.addresses.append(first)
        self._rates = dict(sorted(self._rates.items()))

    def rate_of(self, address: str) -> int | None:
        """Return the sampling rate of the narrowest entry that holds the address, or None if none does."""
        number = number_of(address)
        for host_bits, rates in self._rates.items():
            if rate := rates.get(number >> host_bits):
                return rate
        return None


@dataclass(frozen=True)
class Port:
    """A UDP port. The schemes `netflow` and `ipfix` both take NetFlow 5, NetFlow 9 and IPFIX."""

    scheme: str
    host: str
    number: int

    @classmethod
    def parse(cls, url: Path | str) -> Self:
        match = _URL.match(str(url))
        assert match
        scheme, rest = match[1].lower(), match[2].removesuffix("/")
        with suppress(ValueError):
            parts = urlsplit(f"//:{rest}" if rest.isdigit() else f"//{rest}")
            if parts.port != 0 and not re.search(r"[/?#@\s]", rest):
                return cls(scheme, parts.hostname or "127.0.0.1", parts.port or _USUAL_PORTS[scheme])
        raise FedidsError(
            f"{url} is not a valid port. Write {scheme}://HOST:PORT, with an IPv6 address in brackets."
        )

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.number}"

    @property
    def is_sflow(self) -> bool:
        return self.scheme == "sflow"

    def resolve(self, exporters: Exporters) -> tuple[socket.AddressFamily, str]:
        """Return the address to bind.

        One that other machines can reach is refused without a list of exporters.
        """
        try:
            family, *_, (address, *_) = min(socket.getaddrinfo(self.host, None, type=socket.SOCK_DGRAM))
        except (OSError, UnicodeError):
            raise FedidsError(f"cannot listen on {self}: the name {self.host} is unknown here.") from None
        parsed = parse_address(str(address))
        if not (exporters.texts or (parsed and parsed.is_loopback)):
            raise FedidsError(
                f"other machines can reach {self}, so name the routers that may send to it: --exporter "
                "ADDRESS for each, or `exporters` under [detector] in site.toml."
            )
        return family, str(address)

    def bind(self, exporters: Exporters) -> socket.socket:
        family, address = self.resolve(exporters)
        bound = socket.socket(family, socket.SOCK_DGRAM)
        with suppress(OSError):  # other systems than Linux refuse a size that they do not grant
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BYTES)
        try:
            bound.bind((address, self.number))
        except OSError as error:
            bound.close()
            advice = "Name an address of this machine, and a port above 1023."
            if error.errno == errno.EADDRINUSE:
                advice = (
                    f"Choose another port, or stop the program that `ss -ulpn sport = {self.number}` shows."
                )
            raise FedidsError(f"cannot listen on {self}: {error.strerror}. {advice}") from None
        return bound


def ports_in(sources: Iterable[Path | str], exporters: Exporters | None = None) -> list[Port]:
    ports = list(dict.fromkeys(Port.parse(source) for source in sources if is_url(source)))
    if exporters and exporters.texts and not ports:
        raise FedidsError("exporters need a port to send to, such as netflow://HOST:2055")
    return ports
