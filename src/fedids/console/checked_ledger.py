"""Checking a ledger in the background, so that no page waits for the check of a large one."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from fedids.console.party import Party
from fedids.ledger.store import open_to_read
from fedids.reports.overview import Overview, read_overview, versions_of

# A ledger within both limits is checked in about a quarter of a second.
_FEW_BLOCKS, _FEW_BYTES = 250, 40_000_000


@dataclass(frozen=True)
class CheckedLedger:
    """The result of the last check.

    If it is not current, the file has changed and a new check is under way.
    """

    overview: Overview
    is_current: bool


def checked_ledger(party: Party) -> CheckedLedger:
    return _checker_of(party.ledger, party.federation).latest()


class _Checker:
    def __init__(self, ledger: Path, federation: str | None) -> None:
        self._ledger, self._lock = ledger, threading.Lock()
        self._read = partial(read_overview, ledger, federation)
        self._overview = Overview()
        self._checked: object = None
        self._running: tuple[object, Future[Overview]] | None = None

    def latest(self) -> CheckedLedger:
        with self._lock:
            versions = versions_of(self._ledger)
            if self._running and self._running[1].done():
                (began_at, result), self._running = self._running, None
                self._overview, self._checked = result.result(), began_at
            if versions != self._checked and not self._running:
                if _is_small([path for path, version in versions if version]):
                    self._overview, self._checked = self._read(), versions
                else:
                    self._running = versions, Future()
                    threading.Thread(target=self._check, args=(self._running[1],), daemon=True).start()
            return CheckedLedger(self._overview, versions == self._checked)

    def _check(self, result: Future[Overview]) -> None:
        try:
            result.set_result(self._read())
        except Exception as error:  # the next page shows it
            result.set_exception(error)


_checker_of = cache(_Checker)


def _is_small(ledgers: list[Path]) -> bool:
    blocks = size = 0
    for ledger in ledgers:
        with open_to_read(ledger) as store:
            blocks, size = blocks + store.stored(), size + ledger.stat().st_size
        if blocks > _FEW_BLOCKS or size > _FEW_BYTES:
            return False
    return True
