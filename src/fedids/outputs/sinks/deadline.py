"""Limits the time of a whole exchange with a receiver.

A socket's timeout applies to each read, so a receiver that answers a byte at a time would never reach it.
"""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import TypeVar

DEADLINE = 30.0

Watch = Callable[[socket.socket], None]
_Result = TypeVar("_Result")


def within_deadline(exchange: Callable[[Watch], _Result]) -> _Result:
    """Run `exchange`, and raise `TimeoutError` at the deadline. It must pass each socket to its argument.

    It runs in a thread, since nothing can interrupt the lookup of a name. Its sockets are shut down at the
    deadline, so that thread ends too, and sends nothing afterwards.
    """
    result, lock, is_over = Future[_Result](), threading.Lock(), threading.Event()
    sockets = ExitStack()

    def watch(connection: socket.socket) -> None:
        with lock:
            # TLS takes a socket's descriptor over, so the connection is held by a duplicate.
            sockets.callback(_shut_down, connection.dup())
            if is_over.is_set():
                sockets.close()

    def work() -> None:
        try:
            result.set_result(exchange(watch))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        if wait([result], DEADLINE).done:
            return result.result()
        raise TimeoutError(f"it did not finish within {DEADLINE:g} seconds")
    finally:
        with lock:
            is_over.set()
            sockets.close()


def _shut_down(connection: socket.socket) -> None:
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
