"""The common flow record, the readers' options, and `Flows`, the batch that every reader returns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.errors import FedidsError

FAILED_STATES = ("unanswered", "rejected")
STATES = (*FAILED_STATES, "reset", "closed", "open")

RECORD: Mapping[str, pl.DataType] = {
    "start": pl.Datetime("us", "UTC"),
    "duration": pl.Float64(),
    "src_ip": pl.String(),
    "src_port": pl.Int32(),
    "dst_ip": pl.String(),
    "dst_port": pl.Int32(),
    "protocol": pl.Int32(),
    "src_packets": pl.Float64(),
    "dst_packets": pl.Float64(),
    "src_bytes": pl.Float64(),
    "dst_bytes": pl.Float64(),
}
COMMON: Mapping[str, pl.DataType] = {**RECORD, "state": pl.String(), "uid": pl.String(), "label": pl.String()}
NAMES: Mapping[str, pl.DataType] = {
    **{name: RECORD[name] for name in ("start", "src_ip", "dst_ip", "dst_port")},
    **dict.fromkeys(("kind", "name", "query_type", "response"), pl.String()),
    "answers": pl.List(pl.String),
    "client_port": pl.Int32(),
    **dict.fromkeys(("sensor", "fingerprint", "mac"), pl.String()),
    **dict.fromkeys(("proxied", "posted", "program", "self_signed", "wrong_certificate"), pl.Boolean()),
    "quic": pl.Boolean(),
}
"""The columns of `Flows.names`. Only `start` and `src_ip`, the client, are never null.

`kind` is "dns" for a lookup, "tls" for a TLS or QUIC handshake, "http" for a request, and "lease" for a DHCP
lease. A handshake or request has no `name` if the client sent none, or sent an address. A lease gives
`src_ip` to the device with this `mac` and this host `name`.

A request is `proxied` if it asks a proxy for the name, which may then be an address. It is `posted` if it
sent a body. `program` says that the reply was an executable or a script. `fingerprint` is the TLS client's
JA4 or JA3. `wrong_certificate` says that the server's certificate is not for the name. `quic` marks a
handshake from a log of QUIC.
"""
ACTIVITY_COLUMNS = ("sensor", "syn", "sent_bytes", "src_mac", "sampling_rate")
"""Columns that only detection reads, and that a format may lack. They are never a model's inputs.

`sensor` names the device that saw a flow. `syn` is true if the log shows that the source opened the
connection with a SYN. `sent_bytes` is `src_bytes`, or more where the log shows that the sensor missed some.
`src_mac` is the MAC address that the source's frames came from, in lower case with colons.
`sampling_rate` is N if the sensor saw one packet in N. The counts have already been multiplied by it.
"""
ACTIONS: Mapping[str, pl.DataType] = {
    **{name: RECORD[name] for name in ("start", "src_ip", "src_port", "dst_ip", "dst_port")},
    **dict.fromkeys(("service", "client", "server", "session", "user", "outcome"), pl.String()),
    **dict.fromkeys(("method", "url", "agent", "referrer"), pl.String()),
    "status": pl.Int32(),
}
"""The columns of `Flows.actions`, the logins and web requests. Each has a `start` and a `service`.

`service` is "ssh", "windows", "kerberos", "ntlm" or "web". `client` and `server` are machines' names, which
many logs give in place of addresses. The rows of one connection to sshd share a `session`.

A login's `outcome` is "failed" for a wrong password, "accepted" for a right one, and "by key" for a success
without one. "refused" says only that its session did not get in, which other rows may say too. "machine" is
a computer's logon to its own account, which shows that `client` has the address `src_ip`.
"wrong answer" is a failure at sshd's prompt, which the row before it may have given as "failed".
"""
SYSTEM_LOG = "system log"
"""The `format` of a batch that has actions in place of flows."""
NO_NAMES = pl.DataFrame(schema=NAMES)
NO_ACTIONS = pl.DataFrame(schema=ACTIONS)
NO_FLOWS = pl.DataFrame(schema={name: dtype for name, dtype in COMMON.items() if name != "label"})
NO_REPLIES = pl.DataFrame(schema={"row": pl.UInt64, "reply": pl.UInt64})


@dataclass(frozen=True)
class ReadOptions:
    label_column: str | None = None
    """The column that holds the labels, where it is not the format's own or `label`."""
    label_file: Path | Sequence[Path] | None = None
    """CSVs of time ranges, addresses and families, which override the data's own labels."""
    alert_labels: bool = False
    """Label flows by the Suricata alerts and Zeek notices among the inputs."""
    timezone: str = "UTC"
    """The zone of times that are written without one."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February.

    It is needed only where neither the format nor the values show that.
    """
    categorical: Mapping[str, bool] = field(default_factory=dict)
    """Says which columns of a generic table, such as `table.flag`, are categories and which are numbers.

    The type of any other column is guessed from its values.
    """
    mapping: Path | None = None
    """A TOML file that names the fields of a log which no format reads."""
    salvage: bool = False
    """Read on past a damaged file, and list it in `ReadCounts.damaged`. Otherwise it is an error."""
    unmatched: str = field(default="benign", kw_only=True)
    """The label of a flow that no alert and no row of a label file matches."""
    quiet: bool = field(default=False, kw_only=True)
    """Leave out the warnings about files, because another pass over the same files gives them."""
    written_by: float | None = field(default=None, kw_only=True)
    """A line without a year is dated no later than this Unix time, and no later than its file's
    last change.
    """
    as_logged: bool = field(default=False, kw_only=True)
    """Return the records unjoined, for a caller that passes them through `Connections` itself."""
    activity: bool = False
    """Also read `Flows.names`, `ongoing` and `actions`, and those of `ACTIVITY_COLUMNS` that the log has.

    Detection sets this. It reads a log again later, so a last line that may be half written is skipped.
    """


@dataclass(frozen=True)
class ReadCounts:
    """Counts of the records that were read, rejected or incomplete."""

    rows: int = 0
    reasons: Mapping[str, int] = field(default_factory=dict)
    """How many records were rejected, by cause."""
    missing: int = 0
    """How many times and measurements in the kept rows were empty, not finite or impossible."""
    raw_bytes: int = 0
    """The size of the input once decompressed."""
    damaged: tuple[str, ...] = ()
    """The name of each file that could not be read to its end, with the cause."""

    @property
    def rejected(self) -> int:
        return sum(self.reasons.values())

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        return ReadCounts(
            self.rows + other.rows,
            dict(Counter(self.reasons) + Counter(other.reasons)),
            self.missing + other.missing,
            self.raw_bytes + other.raw_bytes,
            self.damaged + other.damaged,
        )

    def describe_rejected(self) -> str:
        return ", ".join(f"{why}: {count:,}" for why, count in Counter(self.reasons).most_common())


@dataclass(frozen=True)
class Flows:
    """A table of flows: `row`, the columns of `COMMON` that the format has, and `<format>.<name>` columns.

    `row` is a flow's position in the input. Rejected records have a position too, so the gaps show them.
    """

    table: pl.DataFrame
    format: str
    source: str
    counts: ReadCounts
    replies: pl.DataFrame = field(default_factory=NO_REPLIES.clone)
    """The records that were joined to an earlier one.

    `reply` is such a record's position, and `row` is that of its flow, which may come in a later batch.
    """
    names: pl.DataFrame = field(default_factory=NO_NAMES.clone)
    """The names that hosts asked for, in the columns of `NAMES`."""
    ongoing: pl.DataFrame = field(default_factory=NO_FLOWS.clone)
    """Connections that were still open when logged. They come again in `table` when they end."""
    variant: str | None = None
    """Which build of the tool wrote the input, where builds give one column different meanings."""
    records: pl.DataFrame | None = field(default=None, kw_only=True)
    """The records that have just been read, if the format's records are joined into connections.

    Floods are detected in these, as a connection may wait minutes. They have the columns of `RECORD`, with
    the counts of their own period alone, and where known `src_flags`, `sampling_rate` and `sensor`.
    """
    pending: int | None = field(default=None, kw_only=True)
    """The lowest `row` of a flow that may get further records. It is None with `ReadOptions.activity`."""
    actions: pl.DataFrame = field(default_factory=NO_ACTIONS.clone, kw_only=True)
    """Logins and web requests, in the columns of `ACTIONS`."""
    forgeable: bool = field(default=False, kw_only=True)
    """Whether the records came in datagrams, which anybody who can reach the port could have sent."""

    @property
    def tables(self) -> dict[str, pl.DataFrame]:
        """The tables whose rows have times, each under the name of its field."""
        tables = {name: getattr(self, name) for name in ("table", "names", "ongoing", "actions", "records")}
        return {name: table for name, table in tables.items() if table is not None}

    def emptied(self) -> "Flows":
        """Return a batch of the same log, without any rows."""
        tables: dict[str, Any] = {name: table.clear() for name, table in self.tables.items()}
        return replace(self, counts=ReadCounts(), replies=NO_REPLIES, **tables)


def records_in(flows: Flows) -> ReadCounts:
    """Return a batch's counts, with names, actions and open connections counted among the usable rows."""
    return flows.counts + ReadCounts(flows.names.height + flows.ongoing.height + flows.actions.height)


def raise_if_damaged(counts: ReadCounts) -> None:
    """Raise if any file was damaged. A command calls this after it has delivered its result."""
    if counts.damaged:
        raise FedidsError(
            "\n".join(["the result lacks what could not be read of these files:", *counts.damaged])
        )
