"""A region's seat: its site folder in the parent, and the socket there that joins two processes.

FLARE allows a process one end. So the seat's process dials the parent, and hands each request to the region's
coordinator, which listens for its own sites.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import NoReturn

from fedids.core.errors import FedidsError
from fedids.deployment.joining.enrolment import GENESIS_FILE, genesis_of
from fedids.deployment.settings import FederationSettings
from fedids.ledger.charter import Charter

_SOCKET = "region.sock"
_LONGEST_PATH = 100  # of a socket, in bytes
_RESTART_SECONDS = 120


def seat_of(centre: Path, settings: FederationSettings) -> Path:
    return (centre / Path(settings.parent or "").expanduser()).resolve()


def parent_charter(centre: Path, settings: FederationSettings) -> Charter | None:
    """The charter that a region's seat has joined. Raises unless the region's settings suit it."""
    if settings.parent is None:
        return None
    seat = seat_of(centre, settings)
    if not (seat / "site.toml").exists() or not (seat / GENESIS_FILE).exists():
        raise FedidsError(
            f"`parent` in {centre / 'coordinator.toml'} leads to {seat}, which has not joined a federation. "
            "Join the parent first, and give that folder's path from the coordinator's."
        )
    _address(seat)
    parent = genesis_of(seat).charter
    settings.rules.check_parent(parent.rules)
    theirs, ours = parent.terms and parent.terms.schedule.deadline, settings.schedule.deadline
    if theirs and ours and ours >= theirs and not (centre / GENESIS_FILE).exists():
        raise FedidsError(
            f"the parent waits {theirs:g} s for a round, so one late site would make the whole region late. "
            f"Set a shorter deadline under [schedule] in {centre / 'coordinator.toml'}."
        )
    return parent


def listen(seat: Path, answer: Callable[[bytes], bytes]) -> None:
    """Answer the seat's process in the background. An empty answer is silence."""
    Path(address := _address(seat)).unlink(missing_ok=True)
    listener = Listener(address)
    Path(address).chmod(0o600)

    def serve(connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):  # the seat has gone, and the parent will ask again
            connection.send_bytes(answer(connection.recv_bytes()))

    def accept() -> NoReturn:
        while True:
            try:
                threading.Thread(target=serve, args=[listener.accept()], daemon=True).start()
            except OSError as error:
                logging.getLogger("fedids").error("the seat could not be answered: %s", error)
                time.sleep(1)

    threading.Thread(target=accept, daemon=True).start()


class Unanswered(OSError):
    """The parent is told nothing, so that it waits or asks again."""


class Seat:
    """Passes the parent's requests on. It waits out a restart of the coordinator, but only once."""

    def __init__(self, folder: Path) -> None:
        self._address = _address(folder)
        self._gone_since: float | None = None

    def is_served(self) -> bool:
        with suppress(OSError), Client(self._address):
            return True
        return False

    def handle(self, message: bytes) -> bytes:
        while True:
            try:
                with Client(self._address) as connection:
                    self._gone_since = None
                    connection.send_bytes(message)
                    answer = connection.recv_bytes()
                break
            except (EOFError, OSError):
                self._gone_since = self._gone_since or time.monotonic()
                if time.monotonic() - self._gone_since > _RESTART_SECONDS:
                    raise Unanswered("its region's coordinator is not running") from None
                time.sleep(0.5)
        if not answer:
            raise Unanswered("its region has no answer yet: see the status of the region's coordinator")
        return answer


def _address(seat: Path) -> str:
    if len(os.fsencode(path := seat.resolve() / _SOCKET)) > _LONGEST_PATH:
        raise FedidsError(f"the path of {seat} is too long to hold a socket. Move it to a shorter one.")
    return str(path)
