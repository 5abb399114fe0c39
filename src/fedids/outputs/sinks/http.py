"""Sends each alert as the body of its own HTTP POST."""

from fedids.outputs.sinks.endpoint import HttpEndpoint
from fedids.outputs.sinks.sink import Alerts, Destination, Rejection


class HttpSink:
    batch = 1

    def __init__(self, destination: Destination) -> None:
        self._endpoint = HttpEndpoint(destination)
        self.name = self._endpoint.name

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        [(incident, line)] = alerts
        kind = "application/json" if line.startswith("{") else "text/plain; charset=utf-8"
        try:
            self._endpoint.deliver(line, {"Content-Type": kind, "X-Incident-Id": incident.id})
        except Rejection as refusal:
            return {incident.id: refusal}
        return {}
