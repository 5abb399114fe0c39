"""The transport for researchers who run Flower: bytes over its Message API, from inside a ServerApp."""

import math
import os
import time
from collections.abc import Callable, Mapping

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedids.core.errors import FedidsError
from fedids.federation.transports import Endpoint

_POLL_SECONDS = 0.2
_INTRODUCTION_SECONDS = 120


class FlowerTransport:
    def __init__(self, grid: Grid) -> None:
        _refuse_telemetry()
        self._grid = grid
        self._names: dict[int, str] = {}

    def connected(self) -> set[str]:
        return set(self._nodes())

    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> dict[str, bytes]:
        nodes = {node: name for name, node in self._nodes().items() if name in requests}
        answers = self._ask("query", {node: requests[name] for node, name in nodes.items()}, timeout)
        return {nodes[node]: answer for node, answer in answers.items() if answer is not None}

    def _nodes(self) -> dict[str, int]:
        """Map the parties' names to Flower's numbers for their nodes.

        A new node is asked for its name. Lying gains it nothing, since it lacks that party's keys.
        """
        online = set(self._grid.get_node_ids())
        new = dict.fromkeys(online - self._names.keys(), b"")
        answers = self._ask("query.name", new, _INTRODUCTION_SECONDS)
        self._names |= {node: (answer or b"").decode(errors="replace") for node, answer in answers.items()}
        return {name: node for node, name in self._names.items() if name and node in online}

    def _ask(
        self, kind: str, requests: Mapping[int, bytes], timeout: float | None
    ) -> dict[int, bytes | None]:
        """Send the requests and collect the answers.

        A node that failed gives None, and a late one is absent.
        """
        if not requests:
            return {}
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        messages = [Message(_content(request), node, kind) for node, request in requests.items()]
        waiting = set(self._grid.push_messages(messages))
        answers = {}
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for reply in self._grid.pull_messages(waiting):
                waiting.discard(reply.metadata.reply_to_message_id)
                answers[reply.metadata.src_node_id] = None if reply.has_error() else _bytes_of(reply)
        return answers


def client_app(name_of: Callable[[Context], str], party_of: Callable[[Context], Endpoint]) -> ClientApp:
    """Make the app of a site or keeper.

    Flower starts a new process for every message, so `party_of` must find the party's state on disk.
    """
    app = ClientApp()

    @app.query("name")
    def introduce(message: Message, context: Context) -> Message:
        _refuse_telemetry()
        return Message(_content(name_of(context).encode()), reply_to=message)

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        return Message(_content(party_of(context).handle(_bytes_of(message) or b"")), reply_to=message)

    return app


def _refuse_telemetry() -> None:
    """Refuse to run while Flower's telemetry is on.

    Flower reads the switch before an app could turn it off.
    """
    if os.environ.get("FLWR_TELEMETRY_ENABLED", "1") == "1":
        raise FedidsError(
            "Flower's telemetry is on. Start the SuperLink and each SuperNode with FLWR_TELEMETRY_ENABLED=0."
        )


def _content(payload: bytes) -> RecordDict:
    return RecordDict({"fedids": ConfigRecord({"bytes": payload})})


def _bytes_of(message: Message) -> bytes | None:
    payload = message.content.config_records.get("fedids", ConfigRecord()).get("bytes")
    return payload if isinstance(payload, bytes) else None
