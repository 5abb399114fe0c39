"""Joins the calls that several threads make at about the same time into one call.

One site's batches are far too small to fill a GPU, which trains a whole group of sites in the time of one.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

# A group waits this many seconds for another member.
_TIMEOUT = 0.004


class Lockstep:
    """Gathers up to `size` calls for `run_group`, which returns a result for each call's arguments."""

    def __init__(self, run_group: Callable[[list[Any]], Sequence[Any]], size: int) -> None:
        self._run_group, self._size = run_group, size
        self._arrival = threading.Condition()
        self._forming: list[tuple[Any, Future[Any]]] = []

    def __call__(self, *arguments: Any) -> Any:
        result: Future[Any] = Future()
        with self._arrival:
            group = self._forming
            group.append((arguments, result))
            leads = len(group) == 1
            if len(group) == self._size:
                self._forming = []
            self._arrival.notify_all()
            while leads and self._forming is group:
                if not self._arrival.wait(_TIMEOUT) and self._forming is group:
                    self._forming = []
        if leads:
            self._lead(group)
        return result.result()

    def _lead(self, group: list[tuple[Any, Future[Any]]]) -> None:
        try:
            for (_, result), value in zip(group, self._run_group([call for call, _ in group]), strict=True):
                result.set_result(value)
        except BaseException as error:
            for _, result in group:
                if not result.done():
                    result.set_exception(error)
