"""Finds out from an input's first bytes whether it is a system log, and which."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from fedids.flows.limits import DEEPEST_WRAPPERS
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.layout import ORIGINAL, unwrap_head
from fedids.flows.shapes.lines import sample_lines
from fedids.flows.shapes.wrappers import JsonDocument, OriginalLine, Wrapper, is_document
from fedids.flows.system_logs import syslog, web, windows
from fedids.flows.system_logs.actions import Reader, numbered_lines

# A line from any of these programs shows that a syslog is a host's, even while nobody logs in.
_OF_A_HOST = "sshd|sudo|su|login|cron|CRON|crond|CROND|systemd|polkitd|unix_chkpwd|rsyslogd|syslog-ng|dbus"
# Every system log has one of these, and most flow logs are spared a closer look.
_HINT = re.compile(
    rf'\] \\?"| ({_OF_A_HOST})|sshd|pam_|__REALTIME|'.encode()
    + rb'[Ee]vent_?([Ii][Dd]|Code)"|[Ss]tatus|"response|"code"'
)
_ACCESS_LINE = r'^\S+ (\S+ )?- .* \[[^\]]+\] "'
_NUMBERED_RECORD = re.compile(rb"Record \d+\r?\n\{")


@dataclass(frozen=True)
class SystemLog:
    wrappers: Sequence[Wrapper]
    reader: Reader
    is_confident: bool
    """Whether the input is certainly a system log. A firewall's syslog, for example, may be a flow log."""


def find_system_log(head: bytes, depth: int = 0) -> SystemLog | None:
    if depth > DEEPEST_WRAPPERS or not _HINT.search(head, 0, 1 << 16):
        return None
    # evtx_dump puts a line before each indented record.
    if is_document(head) or _NUMBERED_RECORD.match(head):
        return _inside(JsonDocument(), head, depth)
    sample = b"\n".join([*sample_lines(head), b""])
    lines, text = numbered_lines(sample), pl.col("text")

    def share(pattern: str) -> float:
        return float(lines.select(text.str.contains(pattern).mean().fill_null(0)).item())

    if share(r"^\s*\{") > 0.5:
        return _in_json(sample, lines, depth)
    if share(syslog.STAMPED) >= 0.5:
        is_own = pl.col("program").str.contains(rf"^({_OF_A_HOST}|{'|'.join(web.PROGRAMS)})(\b|_)")
        messages = syslog.messages_in(lines)
        own = messages.filter(is_own | pl.col("message").str.starts_with("pam_")).height
        own += windows.count_events(messages["message"])
        return SystemLog([], syslog.read, 2 * own > lines.height) if own else None
    if share(_ACCESS_LINE) and 2 * web.requests_in(lines, ReadOptions())[0].height >= lines.height:
        return SystemLog([], web.read, True)
    return None


def _in_json(sample: bytes, lines: pl.DataFrame, depth: int) -> SystemLog | None:
    if events := windows.count_events(lines["text"]):
        return SystemLog([], windows.read, 2 * events > lines.height)
    if (shape := web.json_shape(sample)) is None:
        return None
    if reader := syslog.journal(shape):
        return SystemLog([], reader, False)
    if reader := web.json_reader(shape):
        # A sensor on the wire logs requests too, but with both ends, and without nginx's own names.
        has_both = shape.header.shows("destination_ip", "dest_ip", "dst_ip", "server_ip")
        is_nginx = shape.header.shows("time_iso8601", "time_local", "remote_addr")
        return SystemLog([], reader, is_nginx or not has_both)
    originals = (key for key, name in shape.header.written.items() if ORIGINAL.search(name))
    return next(filter(None, (_inside(OriginalLine(shape, key), sample, depth) for key in originals)), None)


def _inside(wrapper: Wrapper, head: bytes, depth: int) -> SystemLog | None:
    inner = find_system_log(unwrap_head(head, [wrapper]), depth + 1)
    return inner and SystemLog([wrapper, *inner.wrappers], inner.reader, inner.is_confident)
