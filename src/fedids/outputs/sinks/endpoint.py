"""Posts to an HTTP endpoint. It follows no redirect and uses no proxy, so data and tokens go nowhere else."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx

from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.outputs.sinks.deadline import Watch, within_deadline
from fedids.outputs.sinks.sink import TIMEOUT, Busy, Destination, Rejection

_BLAMES_THE_REQUEST = (400, 409, 413, 422)
# Like a redirect, these would meet the next request too. Any other status may be due to this one's content.
_OUTAGES = (401, 408, 429, 502, 503, 504)
_ANSWER_BYTES, _REASON_CHARACTERS, _LONGEST_WAIT = 1 << 20, 300, 3600.0


class HttpEndpoint:
    """One URL to post to. `variable` names the environment variable that holds the Authorization header."""

    def __init__(self, destination: Destination, variable: str = "FEDIDS_HTTP_AUTHORIZATION") -> None:
        url = destination.url()
        try:
            self._url = httpx.URL(destination.to)
        except httpx.InvalidURL as error:
            raise FedidsError(f"the address to send to is not a valid URL ({error})") from error
        self._tls = destination.tls(url.scheme == "https")
        # The name appears in messages, so it leaves out the path, which is often a webhook's secret.
        self.name = f"{url.scheme}://{url.netloc}"
        authorization = os.environ.get(variable, "").strip()
        if not (authorization.isascii() and authorization.isprintable()):
            raise FedidsError(f"{variable} must be one line of ASCII, such as 'Bearer TOKEN'")
        self._headers = {"Accept-Encoding": "identity"}
        if authorization:
            self._headers["Authorization"] = authorization
        self._secrets = [s for s in (authorization.rpartition(" ")[2], url.path, url.query) if len(s) > 1]

    def post(self, body: str, headers: Mapping[str, str]) -> dict[str, Any]:
        """Post, and return the JSON object of a 2xx answer, or an empty one.

        Any other answer raises `Rejection`, `Busy` or `OSError`.
        """
        response, text = within_deadline(lambda watch: self._exchange(body, headers, watch))
        status, answer = response.status_code, None
        with suppress(ValueError, RecursionError):
            answer = json.loads(text)
        if response.is_success:
            return answer if isinstance(answer, dict) else {}
        reason = f"HTTP status {status}" + (f" ({said})" if (said := self.reason(answer or text)) else "")
        if seconds := _seconds(response.headers.get("Retry-After", "")):
            raise Busy(reason, seconds)
        if status < 400 or status in _OUTAGES:
            raise OSError(reason)
        raise Rejection(reason, lasting=status in _BLAMES_THE_REQUEST)

    def deliver(self, body: str, headers: Mapping[str, str]) -> None:
        """Post to a receiver of unknown make. Many of those report a failure in an answer of status 200."""
        answer = self.post(body, headers)
        if answer.get("errors") or answer.get("error") or False in (answer.get("ok"), answer.get("success")):
            raise Rejection(f"its answer reports an error ({self.reason(answer)})")

    def reason(self, answer: Any) -> str:
        """Return what the server said, on one short line, without any secret of ours that it repeats."""
        for key in ("error", "reason", "text", "message"):
            if isinstance(answer, dict) and isinstance(answer.get(key), dict | str):
                answer = answer[key]
        text = answer if isinstance(answer, str) else json.dumps(answer)
        for secret in self._secrets:
            text = text.replace(secret, "...")
        return printable(" ".join(text.split())[:_REASON_CHARACTERS])

    def _exchange(self, body: str, headers: Mapping[str, str], watch: Watch) -> tuple[httpx.Response, str]:
        def trace(event: str, facts: Mapping[str, Any]) -> None:
            if event == "connection.connect_tcp.complete":
                watch(facts["return_value"].get_extra_info("socket"))

        content, headers = b"", {**self._headers, **headers}
        try:
            with (
                httpx.Client(verify=self._tls or False, trust_env=False, timeout=TIMEOUT) as client,
                client.stream(
                    "POST", self._url, content=body, headers=headers, extensions={"trace": trace}
                ) as reply,
            ):
                for block in reply.iter_raw():
                    content += block
                    if len(content) > _ANSWER_BYTES:
                        break
        except httpx.HTTPError as error:
            raise OSError(self.reason(str(error)) or type(error).__name__) from error
        return reply, content.decode(errors="replace")


def _seconds(retry_after: str) -> float:
    """Return the wait that a Retry-After header asks for, as a number of seconds or as a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return max(0.0, min(mktime_tz(date) - time.time() if date else int(retry_after), _LONGEST_WAIT))
    return 0.0
