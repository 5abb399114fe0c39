"""The coordinator's end: a component of FLARE's server."""

import errno
import socket
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, ClassVar, Self

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext
from nvflare.apis.signal import Signal
from nvflare.fuel.f3.cellnet.defs import (
    CellChannel,
    CellChannelTopic,
    MessageHeaderKey,
    MessagePropKey,
    ReturnCode,
)
from nvflare.fuel.f3.cellnet.fqcn import FQCN
from nvflare.fuel.f3.message import Message
from nvflare.private.fed.app.server import server_train

from fedids.core.errors import FedidsError
from fedids.federation.transports.flare.hardening import CHANNEL, TOPIC, harden, streams_bytes
from fedids.federation.transports.flare.posts import Answerer
from fedids.federation.transports.flare.routing import Gate, route_posts
from fedids.federation.transports.flare.workspace import Address, Credentials, write_server

_SILENCE_SECONDS = 60
_FOREVER = 1e9
_SESSION_TOPICS = (CellChannelTopic.Challenge, CellChannelTopic.Register, CellChannelTopic.HEART_BEAT)


class FlareTransport:
    def __init__(self) -> None:
        self._engine: Future[Any] = Future()
        self._lock = threading.Lock()
        self._heard: dict[str, float] = {}
        self._waiting: dict[Signal, str] = {}
        self._gate = Gate()

    @classmethod
    def start(
        cls, workspace: Path, address: Address, credentials: Credentials, answer: Answerer | None
    ) -> Self:
        address = _bindable(address)
        transport = CoordinatorComponent.transport = cls()
        harden(FQCN.ROOT_SERVER, credentials, transport._admits, address)
        route_posts(answer, transport._gate)
        arguments = write_server(workspace, address, credentials, CoordinatorComponent)
        threading.Thread(target=transport._serve, args=[arguments], daemon=True).start()
        transport.cell.core_cell.set_cell_disconnected_cb(lambda agent: transport._drop(agent.get_fqcn()))
        return transport

    @property
    def cell(self) -> Any:
        return self._engine.result().get_cell()

    def connected(self) -> set[str]:
        with self._lock:
            return {name for name, at in self._heard.items() if time.monotonic() - at < _SILENCE_SECONDS}

    def bar(self, names: Collection[str]) -> None:
        """Refuse these parties from now on, although their certificates are valid."""
        self._gate.bar(names)
        self._engine.result().disable_clients(list(names))
        for name in names:
            self._drop(name)

    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> dict[str, bytes]:
        signals = {name: Signal() for name in requests}
        pool = ThreadPoolExecutor(max(len(requests), 1))
        calls = {name: pool.submit(self._ask, name, requests[name], signals[name]) for name in requests}
        deadline = time.monotonic() + (_FOREVER if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0 and wait(calls.values(), min(left, 5)).not_done:
            for name in signals.keys() - self.connected():
                signals[name].trigger(True)
        answers = {name: call.result() for name, call in calls.items() if call.done()}
        for signal in signals.values():
            signal.trigger(True)
        pool.shutdown(wait=False)
        return {name: answer for name, answer in answers.items() if answer is not None}

    def _ask(self, name: str, request: bytes, signal: Signal) -> bytes | None:
        with self._lock:
            self._waiting[signal] = name
        try:
            if name not in self.connected():
                return None
            reply = self.cell.send_request(
                channel=CHANNEL,
                topic=TOPIC,
                target=name,
                request=Message(payload=request),
                timeout=_FOREVER,
                optional=True,
                abort_signal=signal,
            )
        finally:
            with self._lock:
                del self._waiting[signal]
        answered = reply.get_header(MessageHeaderKey.RETURN_CODE) == ReturnCode.OK
        return bytes(reply.payload or b"") if answered else None

    def _drop(self, name: str) -> None:
        """Stop waiting for a party that has gone. FLARE itself would wait out the whole deadline."""
        with self._lock:
            self._heard.pop(name, None)
            for signal, asked in self._waiting.items():
                if asked == name:
                    signal.trigger(True)

    def _admits(self, message: Message) -> bool:
        """Let in only logins, heartbeats and answers, and so no commands and no jobs."""
        header = message.get_header
        name = message.get_prop(MessagePropKey.COMMON_NAME)
        if header(MessageHeaderKey.ORIGIN) != name:
            return False
        if header(MessageHeaderKey.CHANNEL) != CellChannel.SERVER_MAIN:
            return streams_bytes(message, CellChannel.RETURN_ONLY)
        if header(MessageHeaderKey.TOPIC) == CellChannelTopic.Challenge:
            self._drop(name)  # it has restarted, perhaps without its old connection ever closing
        elif header(MessageHeaderKey.TOPIC) == CellChannelTopic.HEART_BEAT and name not in self._gate.barred:
            with self._lock:
                self._heard[name] = time.monotonic()
        return header(MessageHeaderKey.TOPIC) in _SESSION_TOPICS

    def _serve(self, arguments: object) -> None:
        try:
            server_train.main(arguments)
        except Exception as error:
            self._engine.set_exception(error)


class CoordinatorComponent(FLComponent):  # type: ignore[misc]
    transport: ClassVar[FlareTransport]

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.SYSTEM_START:
            self.transport._engine.set_result(fl_ctx.get_engine())


def _bindable(address: Address) -> Address:
    """Check that the address can be listened on, and return it with its host as a number.

    FLARE would only log a port that is in use, and try again for ever.
    """
    try:
        with socket.create_server((address.host, address.port)) as server:
            return Address(*server.getsockname())
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise FedidsError(
                f"{address.host} is no address of this machine. In coordinator.toml, write `listen` with one "
                'that is, or `listen = "0.0.0.0"` for every interface.'
            ) from error
        cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise FedidsError(
            f"port {address.port} {cause}. Stop what holds it, or give every party another `address`."
        ) from error
