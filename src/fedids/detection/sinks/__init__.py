"""Where alerts go. The scheme of `--to` chooses the sink."""

from collections.abc import Callable

from fedids.detection.sinks.files import FileSink, StandardOutput
from fedids.detection.sinks.http import HttpSink
from fedids.detection.sinks.sink import Destination, Sink
from fedids.detection.sinks.syslog import SyslogSink
from fedids.errors import FedidsError

SINKS: dict[str, Callable[[Destination], Sink]] = {
    "syslog": SyslogSink,
    "syslog+tls": SyslogSink,
    "tcp": SyslogSink,
    "tls": SyslogSink,
    "http": HttpSink,
    "https": HttpSink,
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
