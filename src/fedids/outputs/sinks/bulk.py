"""Sends alerts to the bulk API of Elasticsearch or OpenSearch."""

import hashlib
import json
import time
from typing import Any

from fedids.detection.incidents.incident import Incident
from fedids.outputs.sinks import deadline
from fedids.outputs.sinks.endpoint import HttpEndpoint
from fedids.outputs.sinks.sink import Alerts, Destination, Rejection

_DEFAULT_INDEX = "fedids-alerts"


class BulkSink:
    """Uses the `create` operation, which both indices and data streams accept.

    A document's id comes from its content, so sending it twice is harmless.
    """

    batch = 100

    def __init__(self, destination: Destination) -> None:
        self._endpoint = HttpEndpoint(destination)
        self.name = self._endpoint.name
        self._index = {"_index": _DEFAULT_INDEX} if destination.url().path.strip("/") == "_bulk" else {}

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        return self._send(alerts, time.monotonic() + deadline.DEADLINE)

    def _send(self, alerts: Alerts, until: float) -> dict[str, Rejection]:
        if time.monotonic() > until:
            return {alert.id: Rejection("it took too long over the rest of the batch") for alert, _ in alerts}
        body = "".join(self._operation(*alert) for alert in alerts)
        try:
            answer = self._endpoint.post(body, {"Content-Type": "application/x-ndjson"})
        except Rejection as refusal:
            if len(alerts) == 1:
                return {alerts[0][0].id: refusal}
            # The request may be too large, or a proxy may object to one alert in it.
            half = len(alerts) // 2
            return self._send(alerts[:half], until) | self._send(alerts[half:], until)
        if answer.get("errors") is False:
            return {}
        try:
            results = zip(alerts, answer["items"], strict=True)
            refusals = {incident.id: self._refusal(*item.values()) for (incident, _), item in results}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise OSError(
                f"its answer lacks a result for each alert ({self._endpoint.reason(answer)})"
            ) from None
        return {id: refusal for id, refusal in refusals.items() if refusal}

    def _operation(self, incident: Incident, line: str) -> str:
        id = f"{incident.id}-{hashlib.sha256(line.encode()).hexdigest()[:16]}"
        document = json.loads(line) if line.startswith("{") else {"message": line}
        document.setdefault("@timestamp", incident.last.isoformat())
        return f"{json.dumps({'create': {**self._index, '_id': id}})}\n{json.dumps(document)}\n"

    def _refusal(self, result: Any) -> Rejection | None:
        status = int(result["status"])
        if 200 <= status < 300 or status == 409:  # a conflict means that the index has this very alert
            return None
        return Rejection(f"status {status} ({self._endpoint.reason(result)})", lasting=status == 400)
