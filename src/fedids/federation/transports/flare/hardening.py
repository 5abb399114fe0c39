"""Hardening NVIDIA FLARE in ways that it has no settings for.

As shipped, a client checks its policy on a job or a file-reading command only if the server's message asks it
to, both ends accept TLS 1.2 and listen on a second port without TLS, and a client trusts the system's
certificate authorities and tells the server its inside address.
"""

import logging
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nvflare.apis.fl_exception import FLCommunicationError
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.drivers import aio_http_driver, net_utils
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.stream_const import STREAM_CHANNEL, STREAM_DATA_TOPIC, StreamHeaderKey
from nvflare.private.fed import authenticator
from nvflare.private.fed.client import communicator, fed_client_base
from nvflare.private.fed.server import fed_server

from fedids.federation.transports.flare.tls import tls_context
from fedids.federation.transports.flare.workspace import Address, Credentials

CHANNEL = "fedids"
TOPIC = "message"
# Room for the largest model's state. Unset, FLARE allocates up to 4 GiB on a sender's word.
LARGEST_MESSAGE = 512 << 20
# Messages travel in frames of 1 MiB. Unset, FLARE reads 2 GiB of one frame before any guard sees it.
LARGEST_FRAME = 4 << 20


def harden(
    name: str, credentials: Credentials, admits: Callable[[Message], bool], binding: Address | None = None
) -> None:
    """Patch FLARE so that this end speaks only TLS 1.3, relays nothing, and drops what `admits` refuses."""

    def guard(message: Message) -> Message | None:
        header = message.get_header
        direct = header(MessageHeaderKey.ORIGIN) == header(MessageHeaderKey.FROM_CELL)
        mine = direct and header(MessageHeaderKey.DESTINATION) == name
        return None if mine and admits(message) else make_reply(ReturnCode.UNAUTHENTICATED)

    def guarded_cell(**options: Any) -> Cell:
        # The server's own would be every interface, with a query that opens the port to administrators.
        urls = [f"http://{binding}"] if binding else options["root_url"]
        cell = Cell(**options | {"root_url": urls, "create_internal_listener": False})
        cell.core_cell.add_incoming_filter("*", "*", guard)
        return cell

    os.environ["NVFLARE_STREAMING_MAX_BLOB_SIZE"] = os.environ["NVFLARE_MAX_MESSAGE_SIZE"] = str(
        LARGEST_MESSAGE
    )
    aio_http_driver.MAX_FRAME_SIZE = LARGEST_FRAME
    fed_client_base.Cell = fed_server.Cell = guarded_cell
    net_utils.get_ssl_context = lambda _, serving: tls_context(credentials, serving)
    authenticator._get_client_ip = lambda: "withheld"
    authenticator.traceback = SimpleNamespace(print_exc=lambda: None)  # it raises the error as well
    communicator.Authenticator = _PatientLogin


class _PatientLogin(authenticator.Authenticator):  # type: ignore[misc]
    """Keeps trying to log in. FLARE's own client gives up if the server stalls or restarts meanwhile."""

    def authenticate(self, *arguments: Any) -> Any:
        self.logger = logging.getLogger(authenticator.__name__)  # its notes belong in FLARE's log
        while True:
            try:
                return super().authenticate(*arguments)
            except FLCommunicationError:
                time.sleep(self.retry_interval)


def streams_bytes(message: Message, channel: str) -> bool:
    """Tell whether a message is part of a stream of plain bytes on `channel`, or acknowledges a stream."""
    header = message.get_header
    if header(MessageHeaderKey.CHANNEL) != STREAM_CHANNEL:
        return False
    if header(MessageHeaderKey.PAYLOAD_ENCODING) not in (Encoding.BYTES, Encoding.NONE):
        return False
    if header(MessageHeaderKey.TOPIC) != STREAM_DATA_TOPIC or header(StreamHeaderKey.SEQUENCE):
        return True  # only a stream's first chunk says where the stream goes and how it is decoded
    plain = header(StreamHeaderKey.PAYLOAD_ENCODING) in (Encoding.BYTES, Encoding.NONE)
    return plain and header(StreamHeaderKey.CHANNEL) == channel
