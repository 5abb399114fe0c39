"""What the roles ask of a network. Only the coordinator calls out; sites and keepers answer."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable


class Endpoint(Protocol):
    """A site or a keeper. Its state is in a folder, so a fresh process can answer the next message."""

    def handle(self, message: bytes) -> bytes:
        """Answer one message. This is thread-safe. A refusal is an answer too, so bad input never raises."""


class Transport(Protocol):
    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> dict[str, bytes]:
        """Deliver each request to the party of that name, in parallel, and collect the answers.

        A party that is unknown, fails, or takes more than `timeout` seconds is absent from the result.
        Its work need not be cancelled: a party answers a repeated request from what it stored.
        """


@runtime_checkable
class TimedTransport(Transport, Protocol):
    """A transport that keeps its own time, and so can leave requests in flight without threads."""

    def now(self) -> float:
        """Return the seconds since some fixed moment."""

    def send(self, requests: Mapping[str, bytes]) -> None:
        """Start the requests and return at once."""

    def receive(self, count: int, timeout: float | None) -> dict[str, bytes | None]:
        """Wait until `count` of the sent requests have ended. None stands for a party that failed."""
