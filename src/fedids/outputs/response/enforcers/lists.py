"""Serves address lists for firewalls to poll, and a response policy zone for a resolver, over WSGI."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from wsgiref.types import StartResponse, WSGIEnvironment

from fedids.outputs.response.actions import Action, Kind
from fedids.outputs.response.guards import is_blockable_name
from fedids.outputs.response.store import ActionStore

_LISTS: dict[str, Kind] = {"/block.txt": "block", "/isolate.txt": "isolate", "/names.txt": "block-name"}
_ZONE = "/names.rpz"
# A resolver fetches the zone this often, and its clients keep an answer this long.
_REFRESH_SECONDS = 5
# A resolver that cannot fetch the zone may use it for this long.
_EXPIRE_SECONDS = 86400


class Lists:
    """The enforcer, which is also the WSGI application.

    `store` keeps the zone's serial number across restarts.
    """

    name = "address list"

    def __init__(self, store: ActionStore) -> None:
        self._store = store
        self._served: tuple[Sequence[Action], str] | None = None

    def apply(self, active: Sequence[Action], now: datetime) -> None:
        names = sorted(one.address for one in active if one.kind == "block-name")
        self._served = active, zone(names, self._serial(names, now))

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> list[bytes]:
        status, text = self._answer("/block.txt" if request["PATH_INFO"] == "/" else request["PATH_INFO"])
        respond(status, [("Content-Type", "text/plain"), ("Cache-Control", "no-store")])
        return [text.encode()]

    def _answer(self, path: str) -> tuple[str, str]:
        if path not in (*_LISTS, _ZONE):
            return "404 Not Found", f"Ask for {', '.join(_LISTS)} or {_ZONE}\n"
        if self._served is None:  # an empty list would lift every block
            return "503 Service Unavailable", ""
        (active, zone_text), now = self._served, datetime.now(UTC)
        if path == _ZONE:
            return "200 OK", zone_text
        lines = (f"{one.address}\n" for one in active if one.kind == _LISTS[path] and one.expires > now)
        return "200 OK", "".join(sorted(lines))

    def _serial(self, names: Sequence[str], now: datetime) -> int:
        """Return the zone's serial, which is the time of its last change.

        It rises even if the clock is put back.
        """
        digest = hashlib.sha256(repr(names).encode()).hexdigest()
        with self._store.transaction():
            known, serial = self._store.note("zone") or (None, 0)
            if known != digest:
                serial = max(serial + 1, int(now.timestamp()))
                self._store.set_note("zone", [digest, serial])
        return int(serial)


def zone(names: Sequence[str], serial: int) -> str:
    """Write a zone that answers NXDOMAIN for exactly these names, and not for the names under them.

    It has no origin, so a resolver can give it any name.
    """
    timers = f"{_REFRESH_SECONDS} {_REFRESH_SECONDS} {_EXPIRE_SECONDS} {_REFRESH_SECONDS}"
    lines = [
        f"$TTL {_REFRESH_SECONDS}",
        f"@ SOA localhost. nobody.localhost. {serial} {timers}",
        "@ NS localhost.",
        *(f"{name} CNAME ." for name in names if is_blockable_name(name)),
    ]
    return "\n".join([*lines, ""])
