"""Sends a signed POST when an action starts, changes or ends, as the Standard Webhooks specification says."""

import base64
import hashlib
import hmac
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from fedids.core.errors import FedidsError
from fedids.outputs.response.actions import Action
from fedids.outputs.response.store import ActionStore
from fedids.outputs.sinks.endpoint import HttpEndpoint
from fedids.outputs.sinks.sink import Destination, Rejection

_SECRET = "FEDIDS_WEBHOOK_SECRET"
_LEAST_KEY_BYTES = 24


class Webhook:
    """Posts to one URL.

    An action is recorded before its start is sent, so a receiver that may have seen the start also gets the
    end.
    """

    def __init__(self, destination: Destination, store: ActionStore) -> None:
        if destination.url().scheme not in ("http", "https"):
            raise FedidsError("a webhook's URL must begin with https:// or http://")
        self._endpoint, self._store = HttpEndpoint(destination, "FEDIDS_WEBHOOK_AUTHORIZATION"), store
        self._key = _key(os.environ.get(_SECRET, "").strip())
        self._note = f"told {hashlib.sha256(destination.to.encode()).hexdigest()}"
        self.name = f"webhook {self._endpoint.name}"

    def apply(self, active: Sequence[Action], now: datetime) -> None:
        # This maps each action to the `_revision` that the receiver has accepted, or to zero.
        confirmed: dict[str, int] = self._store.note(self._note) or {}
        ids = {action.id for action in active}
        ended = filter(None, (self._store.action(id) for id in confirmed if id not in ids))
        refusals: dict[str, Rejection] = {}
        news = (action for action in reversed(active) if confirmed.get(action.id) != _revision(action))
        for action in [*ended, *news]:
            # A new block must not overtake the end of the last one, which would then lift it.
            if action.address in refusals:
                continue
            what = "changed" if confirmed.setdefault(action.id, 0) else "started"
            self._store.set_note(self._note, confirmed)
            try:
                self._tell(what if action.id in ids else "ended", action, now)
            except Rejection as refusal:
                refusals[action.address] = refusal
                continue
            if action.id in ids:
                confirmed[action.id] = _revision(action)
            else:
                del confirmed[action.id]
            self._store.set_note(self._note, confirmed)
        if refusals:
            raise next(iter(refusals.values()))

    def _tell(self, what: str, action: Action, now: datetime) -> None:
        body = json.dumps({"type": f"action.{what}", "timestamp": now.isoformat(), "data": action.to_dict()})
        id, seconds = f"{action.id}-{what}", str(int(time.time()))
        if what == "changed":
            id += f"-{_revision(action)}"
        headers = {
            "webhook-id": id,
            "webhook-timestamp": seconds,
            "webhook-signature": sign(self._key, id, seconds, body),
        }
        self._endpoint.deliver(body, {"Content-Type": "application/json", **headers})


def _revision(action: Action) -> int:
    return 1 + sum(event.event == "changed" for event in action.history)


def sign(key: bytes, id: str, seconds: str, body: str) -> str:
    return "v1," + base64.b64encode(hmac.digest(key, f"{id}.{seconds}.{body}".encode(), "sha256")).decode()


def _key(secret: str) -> bytes:
    with suppress(ValueError):
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        if len(key) >= _LEAST_KEY_BYTES:
            return key
    raise FedidsError(
        f"set {_SECRET} to {_LEAST_KEY_BYTES} random bytes or more in base64: openssl rand -base64 32"
    )
