"""A site's or keeper's end: a component of FLARE's client. It dials out and listens on nothing."""

import logging
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import ClassVar, Self

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.cellnet.defs import CellChannel, MessageHeaderKey, MessageType, ReturnCode
from nvflare.fuel.f3.cellnet.fqcn import FQCN
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message
from nvflare.private.fed.app.client import client_train

from fedids.core.errors import FedidsError
from fedids.federation.transports import Endpoint
from fedids.federation.transports.flare.hardening import CHANNEL, TOPIC, harden, streams_bytes
from fedids.federation.transports.flare.posts import TurnedAway
from fedids.federation.transports.flare.workspace import Address, Credentials, write_client

_SILENCE_SECONDS = 30


class Connection:
    def __init__(self, party: Endpoint) -> None:
        self._party = party
        self._heard = -float("inf")
        self._ended: Future[None] = Future()

    @classmethod
    def start(
        cls, workspace: Path, address: Address, credentials: Credentials, name: str, party: Endpoint
    ) -> Self:
        link = PartyComponent.link = cls(party)
        harden(name, credentials, link._admits)
        arguments = write_client(workspace, address, credentials, name, PartyComponent)
        threading.Thread(target=link._serve, args=[arguments], daemon=True).start()
        return link

    def connected(self) -> bool:
        """Tell whether the coordinator answers. Raise an error once it has turned this party away."""
        if self._ended.done():
            self._ended.result()
        return time.monotonic() - self._heard < _SILENCE_SECONDS

    def _answer(self, request: Message) -> Message:
        try:
            return make_reply(ReturnCode.OK, body=self._party.handle(bytes(request.payload or b"")))
        except Exception as error:
            # The cause stays in this party's own log: it could quote a row.
            if not isinstance(error, OSError):  # such as a full disk, which the party has reported
                logging.getLogger(__name__).exception("a message could not be answered")
            return make_reply(ReturnCode.PROCESS_EXCEPTION)

    def _admits(self, message: Message) -> bool:
        """Let in only plain bytes for the role, and the replies to logging in and to heartbeats."""
        header = message.get_header
        if header(MessageHeaderKey.ORIGIN) != FQCN.ROOT_SERVER:
            return False
        if header(MessageHeaderKey.MSG_TYPE) == MessageType.REQ:
            return streams_bytes(message, CHANNEL)
        if header(MessageHeaderKey.CHANNEL) == CellChannel.SERVER_MAIN:
            self._hear(header(MessageHeaderKey.RETURN_CODE), header(MessageHeaderKey.ERROR))
        return True

    def _hear(self, code: str, reason: str) -> None:
        if code == ReturnCode.OK:
            self._heard = time.monotonic()
        elif code == ReturnCode.UNAUTHENTICATED and str(reason).endswith("is disabled"):
            self._end(TurnedAway())

    def _serve(self, arguments: object) -> None:
        try:
            client_train.main(arguments)
        except Exception as error:
            self._end(FedidsError(f"the login to the coordinator failed ({error}). Start this party again."))
        else:
            self._end(FedidsError("FLARE's client has stopped: see flare/flare.log. Start this party again."))

    def _end(self, error: FedidsError) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)


class PartyComponent(FLComponent):  # type: ignore[misc]
    link: ClassVar[Connection]

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.SYSTEM_BOOTSTRAP:
            cell = fl_ctx.get_engine().get_cell()
            cell.register_request_cb(channel=CHANNEL, topic=TOPIC, cb=self.link._answer)
            # The login comes next, and gives up for good if a busy machine takes 15 s to start the cell.
            while not fl_ctx.get_prop(FLContextKey.SITE_OBJ).communicator.cell:
                time.sleep(0.05)
