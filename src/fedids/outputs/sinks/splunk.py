"""Sends alerts to Splunk's HTTP Event Collector."""

import json
from urllib.parse import parse_qsl

from fedids.outputs.alerts.fields import PRODUCT, SENSOR
from fedids.outputs.sinks.endpoint import HttpEndpoint
from fedids.outputs.sinks.sink import Alerts, Destination, Rejection


class SplunkSink:
    # The collector stops at a batch's first bad event. One event a request shows exactly which were taken.
    batch = 1

    def __init__(self, destination: Destination) -> None:
        self._endpoint = HttpEndpoint(destination)
        self.name = self._endpoint.name
        given = parse_qsl(destination.url().query)
        self._metadata = {"host": SENSOR, "source": PRODUCT, "sourcetype": f"{PRODUCT}:alert"} | {
            name: value for name, value in given if name in ("host", "source", "sourcetype", "index")
        }

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        [(incident, line)] = alerts
        event = json.loads(line) if line.startswith("{") else line
        body = json.dumps({"time": round(incident.last.timestamp(), 3), **self._metadata, "event": event})
        try:
            answer = self._endpoint.post(body, {"Content-Type": "application/json"})
        except Rejection as refusal:
            return {incident.id: refusal}
        if answer.get("code") != 0:
            return {incident.id: Rejection(f"Splunk reports no success ({self._endpoint.reason(answer)})")}
        return {}
