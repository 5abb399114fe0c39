"""Routing what reaches the coordinator's port. Posts go to fedids, and only a party's connection to FLARE."""

import asyncio
import logging
from collections.abc import Collection
from functools import partial
from types import SimpleNamespace

from aiohttp import web
from aiohttp.typedefs import Handler
from nvflare.fuel.f3.drivers import aio_http_driver
from nvflare.fuel.hci.security import get_certificate_common_name

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.federation.transports.flare.posts import INVITED, LARGEST_POST, PREFIX, Answerer, Post
from fedids.federation.transports.flare.workspace import HEARTBEAT_SECONDS

_LOG = logging.getLogger("fedids")
# The answer to its next heartbeat tells a barred party why, so its connection is left open for that long.
_NOTICE_SECONDS = 3 * HEARTBEAT_SECONDS


class Gate:
    """Keeps the connections of barred parties from FLARE, which would read what they send."""

    def __init__(self) -> None:
        self.barred: frozenset[str] = frozenset()
        self._open: dict[asyncio.Transport, tuple[str, asyncio.AbstractEventLoop]] = {}

    def bar(self, names: Collection[str]) -> None:
        self.barred = frozenset(names)
        for transport, (sender, loop) in self._open.copy().items():
            if sender in self.barred:
                loop.call_soon_threadsafe(loop.call_later, _NOTICE_SECONDS, transport.abort)

    async def admit(self, sender: str, request: web.Request, handler: Handler) -> web.StreamResponse:
        if sender.startswith(INVITED) or not (transport := request.transport):
            raise web.HTTPForbidden(text="an invitation is good only for joining")
        self._open[transport] = sender, asyncio.get_running_loop()
        try:
            if sender in self.barred:
                raise web.HTTPGone
            return await handler(request)
        finally:
            del self._open[transport]


def route_posts(answer: Answerer | None, gate: Gate) -> None:
    @web.middleware
    async def route(request: web.Request, handler: Handler) -> web.StreamResponse:
        certificate = request.get_extra_info("peercert")
        if not certificate:  # the connection has closed already
            raise web.HTTPForbidden
        sender = get_certificate_common_name(certificate)
        if not (answer and request.method == "POST" and request.path.startswith(PREFIX)):
            return await gate.admit(sender, request, handler)
        if request.content_length is None or request.content_length > LARGEST_POST:
            raise web.HTTPForbidden(text="the request is too large, or does not state its length")
        topic, serial = request.path.removeprefix(PREFIX), int(certificate["serialNumber"], 16)
        # The limit holds again here, for a body that was compressed.
        post = Post(sender, serial, topic, await request.clone(client_max_size=LARGEST_POST).read())
        try:
            return web.Response(body=await asyncio.to_thread(answer, post))
        except Refused as error:
            raise web.HTTPForbidden(text=str(error)) from None
        except (FedidsError, OSError) as error:
            _LOG.error("%s could not be answered: %s", sender, error)
            raise web.HTTPServiceUnavailable from None

    parts = {name: getattr(web, name) for name in web.__all__}
    aio_http_driver.web = SimpleNamespace(
        **parts | {"Application": partial(web.Application, middlewares=[route])}
    )
