"""Where alerts go. The scheme of `--to` chooses the sink."""

from collections.abc import Callable

from fedids.core.errors import FedidsError
from fedids.outputs.sinks.files import FileSink, StandardOutput
from fedids.outputs.sinks.http import HttpSink
from fedids.outputs.sinks.sink import Destination, Sink
from fedids.outputs.sinks.syslog import SyslogSink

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
