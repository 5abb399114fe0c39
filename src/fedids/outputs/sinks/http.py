"""One POST for each alert. No redirect or proxy is followed, so alerts and the token go only where told."""

import os
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote

from fedids.core.errors import FedidsError
from fedids.outputs.sinks.sink import TIMEOUT, Alerts, Destination, Refused

# These fault the alert itself. Any other failure is the endpoint's, and would meet the next alert too.
_REFUSALS = (400, 409, 413, 422)


class HttpSink:
    batch = 1

    def __init__(self, destination: Destination) -> None:
        url = destination.url()
        self._tls = destination.tls(url.scheme == "https")
        self._host = url.netloc
        self._target = quote(
            url._replace(scheme="", netloc="", fragment="").geturl() or "/", "%/?&=+:@,;$!*'()"
        )
        # Without the path, which is the secret of many a webhook.
        self.name = f"{url.scheme}://{url.netloc}"
        self._authorization = os.environ.get("FEDIDS_HTTP_AUTHORIZATION", "").strip()
        if not (self._authorization.isascii() and self._authorization.isprintable()):
            raise FedidsError("FEDIDS_HTTP_AUTHORIZATION must be one line of ASCII, such as 'Bearer TOKEN'")

    def send(self, alerts: Alerts) -> None:
        for incident, line in alerts:
            headers = {
                "Content-Type": "application/json" if line.startswith("{") else "text/plain; charset=utf-8",
                "X-Incident-Id": incident.id,
                **({"Authorization": self._authorization} if self._authorization else {}),
            }
            try:
                with closing(self._connect()) as connection:
                    connection.request("POST", self._target, line.encode(), headers)
                    status = connection.getresponse().status
            except HTTPException as error:
                raise OSError(f"no valid HTTP answer ({type(error).__name__})") from error
            if not 200 <= status < 300:
                raise (Refused if status in _REFUSALS else OSError)(f"HTTP status {status}")

    def _connect(self) -> HTTPConnection:
        if self._tls:
            return HTTPSConnection(self._host, timeout=TIMEOUT, context=self._tls)
        return HTTPConnection(self._host, timeout=TIMEOUT)
