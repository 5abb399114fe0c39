"""Runs a small HTTP server in a thread, for the metrics and block lists that other programs poll."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import WSGIApplication

from fedids.core.errors import FedidsError


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def handle_error(self, *_: object) -> None:
        """Log nothing, since clients often disconnect early."""


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def listen(address: str, what: str, application: WSGIApplication) -> Iterator[int]:
    """Serve a WSGI application, and yield its port. `address` is HOST:PORT, or PORT alone for loopback."""
    try:
        url = urlsplit(f"//{address}" if ":" in address else f"//:{address}")
        if url.port is None:
            raise ValueError("it has no port")
        host = url.hostname or "127.0.0.1"
        server = make_server(host, url.port, application, _Server6 if ":" in host else _Server, _Handler)
    except (OSError, ValueError) as error:
        raise FedidsError(
            f"cannot serve {what} on '{address}' ({error}). Give a free PORT or HOST:PORT."
        ) from error
    logging.getLogger("fedids").info("%s are on %s port %d", what, host, server.server_port)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
