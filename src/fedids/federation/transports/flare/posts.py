"""Plain requests to the coordinator's port, beside FLARE's connection: for joining and for renewing.

They have the same mutual TLS. An invitation's certificate is good for these, and for nothing else.
"""

import http.client
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.federation.transports.flare.tls import explain, tls_context
from fedids.federation.transports.flare.workspace import Address, Credentials

PREFIX = "/fedids/"
INVITED = "invited:"  # begins the name in an invitation's certificate. No party's name has a colon.
LARGEST_POST = 1 << 16

_LARGEST_ANSWER = 1 << 26  # a welcome lists the founders, with 2 kB for each
_SECONDS = 60


@dataclass(frozen=True)
class Post:
    """A request that has reached the coordinator.

    `sender` and `serial` come from its checked TLS certificate.
    """

    sender: str
    serial: int
    topic: str
    body: bytes


# The sender is told the text of a `Refused`, and of no other error.
Answerer = Callable[[Post], bytes]


class Unreachable(FedidsError):
    """The coordinator gave no answer, so it is worth asking again."""


class TurnedAway(FedidsError):
    """The coordinator says that this party has been revoked. Dialling again would not help."""

    def __init__(self) -> None:
        super().__init__("the coordinator turns this party away: it has been revoked. Ask its operator.")


def check_admitted(address: Address, credentials: Credentials) -> None:
    """Raise `TurnedAway` if the coordinator says so. One that cannot be reached says nothing."""
    context = tls_context(credentials, serving=False)
    connection = http.client.HTTPSConnection(address.host, address.port, timeout=_SECONDS, context=context)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/")
        if connection.getresponse().status == HTTPStatus.GONE:
            raise TurnedAway


def post(address: Address, context: ssl.SSLContext, topic: str, body: bytes = b"") -> bytes:
    connection = http.client.HTTPSConnection(address.host, address.port, timeout=_SECONDS, context=context)
    try:
        with closing(connection):
            connection.request("POST", PREFIX + topic, body)
            response = connection.getresponse()
            answer = response.read(_LARGEST_ANSWER)
    except (OSError, http.client.HTTPException) as error:
        kind = FedidsError if isinstance(error, ssl.SSLCertVerificationError) else Unreachable
        raise kind(f"the coordinator at {address} cannot be reached: {explain(error)}") from error
    if response.status == HTTPStatus.FORBIDDEN:
        raise Refused(f"the coordinator refuses: {answer[:1000].decode(errors='replace')}")
    if response.status == HTTPStatus.NOT_FOUND:
        raise FedidsError(
            f"the coordinator at {address} runs an earlier fedids. Ask its operator to upgrade."
        )
    if response.status != HTTPStatus.OK:
        raise Unreachable(f"the coordinator at {address} has a problem. Its operator has the details.")
    return answer


def post_as(credentials: Credentials, address: Address, topic: str, body: bytes = b"") -> bytes:
    return post(address, tls_context(credentials, serving=False), topic, body)
