"""A region's uplink: the process that stands for the region as one site of its parent.

FLARE allows a process only one connection end, and the region's coordinator already listens for its own
sites. So the uplink dials the parent, and passes each request to the coordinator through a Unix socket.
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
from fedids.deployment.joining.enrolment import genesis_of, has_joined
from fedids.deployment.settings import FederationSettings
from fedids.ledger.charter import Charter

_SOCKET = "region.sock"
_LONGEST_PATH = 100
"""A Unix socket's path can have about this many bytes."""
_RESTART_SECONDS = 120


def uplink_folder_of(centre: Path, settings: FederationSettings) -> Path:
    return (centre / Path(settings.parent or "").expanduser()).resolve()


def parent_charter(centre: Path, settings: FederationSettings) -> Charter | None:
    """Return the charter that a region's uplink has joined.

    Raise an error unless the region's settings suit it.
    """
    if settings.parent is None:
        return None
    uplink = uplink_folder_of(centre, settings)
    if not (uplink / "site.toml").exists() or not has_joined(uplink):
        raise FedidsError(
            f"`parent` in {centre / 'coordinator.toml'} leads to {uplink}, which has not joined a "
            "federation. Join the parent first, and give that folder's path from the coordinator's."
        )
    _address(uplink)
    parent = genesis_of(uplink).charter
    settings.rules.check_parent(parent.rules)
    theirs, ours = parent.terms and parent.terms.schedule.deadline, settings.schedule.deadline
    if theirs and ours and ours >= theirs and not has_joined(centre):
        raise FedidsError(
            f"the parent waits {theirs:g} s for a round, so one late site would make the whole region late. "
            f"Set a shorter deadline under [schedule] in {centre / 'coordinator.toml'}."
        )
    return parent


def listen(uplink: Path, answer: Callable[[bytes], bytes]) -> None:
    """Answer the uplink's process in the background.

    An empty answer means that the parent is told nothing.
    """
    Path(address := _address(uplink)).unlink(missing_ok=True)
    listener = Listener(address)
    Path(address).chmod(0o600)

    def serve(connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):  # the uplink has gone, and the parent will ask again
            connection.send_bytes(answer(connection.recv_bytes()))

    def accept() -> NoReturn:
        while True:
            try:
                threading.Thread(target=serve, args=[listener.accept()], daemon=True).start()
            except OSError as error:
                logging.getLogger("fedids").error("the uplink could not be answered: %s", error)
                time.sleep(1)

    threading.Thread(target=accept, daemon=True).start()


class Unanswered(OSError):
    """The region has no answer. The parent is told nothing, so that it waits or asks again."""


class Uplink:
    """Passes the parent's requests on to the region's coordinator, and waits out one restart of that."""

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


def _address(uplink: Path) -> str:
    if len(os.fsencode(path := uplink.resolve() / _SOCKET)) > _LONGEST_PATH:
        raise FedidsError(f"the path of {uplink} is too long to hold a socket. Move it to a shorter one.")
    return str(path)
