"""The table of sinks, to which alerts are sent.

The scheme of `--to` chooses one, and for HTTP so does the path.
"""

import re
from collections.abc import Callable

from fedids.core.errors import FedidsError
from fedids.outputs.sinks.files import FileSink, StandardOutput
from fedids.outputs.sinks.sink import Destination, Sink
from fedids.outputs.sinks.syslog import SyslogSink


def _http_sink(destination: Destination) -> Sink:
    # The HTTP client takes 6 MB of memory, which a small sensor should not pay for unless it is used.
    from fedids.outputs.sinks import bulk, http, splunk

    path = destination.url().path
    if re.search(r"/_bulk/?$", path):
        return bulk.BulkSink(destination)
    if re.search(r"/services/collector(/event(/1\.0)?)?/?$", path):
        return splunk.SplunkSink(destination)
    return http.HttpSink(destination)


SINKS: dict[str, Callable[[Destination], Sink]] = {
    "syslog": SyslogSink,
    "syslog+tls": SyslogSink,
    "tcp": SyslogSink,
    "tls": SyslogSink,
    "http": _http_sink,
    "https": _http_sink,
}


def open_sink(destination: Destination) -> Sink:
    if destination.to == "-":
        return StandardOutput()
    scheme, is_url, _ = destination.to.partition("://")
    if not is_url:
        return FileSink(destination)
    if scheme.lower() not in SINKS:
        choices = ", ".join(f"{name}://" for name in SINKS)
        raise FedidsError(f"alerts cannot be sent to {scheme}://. Give a file, or one of: {choices}")
    return SINKS[scheme.lower()](destination)
