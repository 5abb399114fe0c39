"""Joins NetFlow's one-way records into connections.

A record is the reply to the one before it with the same two endpoints, if that one runs the other way, is
near in time and in the input, and is not itself a reply. This looks only backwards, so the size of
batches cannot change it. Azure's records, which each tell a part of a connection's life, are joined here too.
"""

import polars as pl

from fedids.flows.format import ACK, ICMP, SYN, TCP, Client, connection_state, opened_by_syn, tcp_state
from fedids.flows.record import ACTIVITY_COLUMNS, COMMON, RECORD

RECORDS_APART = 50_000
SECONDS_APART = 60

ENDPOINTS = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol")

_NEEDED = {**RECORD, "src_flags": pl.Int64(), "dst_flags": pl.Int64(), "sampled": pl.Boolean()}
_NEEDED["reply"] = pl.List(pl.UInt64)
_COUNTS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
_REPLIES = pl.coalesce("dst_packets", "dst_bytes")
_SYSTEM_PORTS = 1024
_ENDS = ("ip", "port", "packets", "bytes", "flags")


class Pairer:
    def __init__(self, client: Client, waiting: pl.DataFrame | None = None) -> None:
        self._client, self.waiting = client, waiting
        self._newest = 0

    @property
    def held(self) -> int:
        return 0 if self.waiting is None else self.waiting.height

    def add(self, records: pl.DataFrame) -> pl.DataFrame:
        """The connections that no later record can change, each with the positions of its `reply` records."""
        self._newest = records["row"][-1] if records.height else self._newest
        lacking = {name: dtype for name, dtype in _NEEDED.items() if name not in records}
        records = records.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in lacking.items())
        in_parts = "phase" in records
        whole = pl.col("phase").is_in(["E", "D"]) if in_parts else _REPLIES > 0
        records = records.with_columns(whole=whole.fill_null(False))
        records = records if self.waiting is None else pl.concat([self.waiting, records], how="diagonal")
        self.waiting = _stitch(records) if in_parts else _pair(records, self._client)
        return self.release(self._newest - RECORDS_APART)

    def release(self, given_up: int) -> pl.DataFrame:
        """All that comes before the first record which is later than `given_up` and may still get a reply."""
        assert self.waiting is not None
        waiting = (~self.waiting["whole"] & (self.waiting["row"].cast(pl.Int64) > given_up)).arg_true()
        count = waiting[0] if len(waiting) else self.waiting.height
        ready, self.waiting = self.waiting[:count], self.waiting[count:]
        ready = _with_state_of_parts(ready) if "phase" in ready else _with_state(ready)
        return ready.select("row", "reply", *(name for name in (*COMMON, *ACTIVITY_COLUMNS) if name in ready))


def _with_state(flows: pl.DataFrame) -> pl.DataFrame:
    """A lone sample does not show that nobody answered, nor that its sender opened the connection."""
    lone = pl.col("sampled").fill_null(False) & ~pl.col("whole")
    flags = pl.col("src_flags"), pl.when("whole").then("dst_flags")
    by_flags = tcp_state(*flags)
    if "syn" in flows:
        flows = flows.with_columns(syn=opened_by_syn(pl.col("protocol"), *flags).fill_null(False))
    from_server = (pl.col("src_port") < _SYSTEM_PORTS) & (pl.col("dst_port") >= _SYSTEM_PORTS)
    turn = lone & from_server & ~pl.col("protocol").is_in(ICMP) & ~_opens("src_flags")
    turned = {
        f"{side}_{name}": pl.when(turn).then(f"{other}_{name}").otherwise(f"{side}_{name}")
        for side, other in (("src", "dst"), ("dst", "src"))
        for name in _ENDS
    }
    if "src_mac" in flows:
        turned["src_mac"] = pl.when(turn).then(None).otherwise("src_mac")
    return flows.with_columns(
        **turned, state=pl.when(~lone).then(connection_state(pl.col("protocol"), _REPLIES, by_flags))
    )


def _opens(flags: str, mask: int = SYN) -> pl.Expr:
    return (pl.col(flags) & (SYN | ACK) == mask).fill_null(False)


def _with_state_of_parts(flows: pl.DataFrame) -> pl.DataFrame:
    denied = pl.col("phase") == "D"
    ended = pl.when(pl.col("src_packets").is_not_null()).then(
        pl.when("whole").then(pl.lit("closed")).otherwise(pl.lit("open"))
    )
    flows = flows.with_columns(
        pl.when(denied).then(0.0).otherwise(name).alias(name)
        for name in ("duration", "dst_packets", "dst_bytes")
    )
    return flows.with_columns(state=connection_state(pl.col("protocol"), _REPLIES, ended))


def _stitch(records: pl.DataFrame) -> pl.DataFrame:
    """The parts of each connection as one record, which has their sums and the phase of the last."""
    ordered = records.sort(*ENDPOINTS, "row")
    same = pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in ENDPOINTS)
    goes_on = (same & ~pl.col("whole").shift() & pl.col("phase").is_in(["C", "E"])).fill_null(False)
    end = pl.col("start").dt.epoch("us") / 1e6 + pl.col("duration").fill_null(0)
    length = (end.max() - pl.col("start").min().dt.epoch("us") / 1e6).round(6)
    joined = ordered.group_by(part=(~goes_on).cum_sum()).agg(
        pl.col("row", *ENDPOINTS).first(),
        pl.col("start").min(),
        pl.col("whole", "phase").last(),
        *(pl.when(pl.col(name).count() > 0).then(pl.sum(name)).alias(name) for name in _COUNTS),
        duration=pl.when(pl.len() > 1).then(length).otherwise(pl.first("duration")),
        reply=pl.col("reply").explode().drop_nulls().append(pl.col("row").slice(1)),
    )
    return joined.drop("part").sort("row")


def _pair(records: pl.DataFrame, client: Client) -> pl.DataFrame:
    """The records with each reply folded into its request."""
    has_ports = ~pl.col("protocol").is_in(ICMP)
    src, dst = (
        pl.concat_str(f"{side}_ip", pl.when(has_ports).then(f"{side}_port").fill_null(0), separator=" ")
        for side in ("src", "dst")
    )
    end = pl.col("start").dt.epoch("us") / 1e6 + pl.col("duration").fill_null(0)
    ordered = records.with_columns(
        low=pl.when(src < dst).then(src).otherwise(dst),
        high=pl.when(src < dst).then(dst).otherwise(src),
        forward=src < dst,
        begin=pl.col("start").dt.epoch("us") / 1e6,
        end=end,
    ).sort("low", "high", "protocol", "row")

    def previous(name: str) -> pl.Expr:
        return pl.col(name).shift()

    gap = pl.max_horizontal(pl.col("begin") - previous("end"), previous("begin") - pl.col("end"))
    follows = pl.all_horizontal(
        *(pl.col(name) == previous(name) for name in ("low", "high", "protocol")),
        pl.col("forward") != previous("forward"),
        ~pl.col("whole") & ~previous("whole"),
        pl.col("row").cast(pl.Int64) - previous("row").cast(pl.Int64) <= RECORDS_APART,
        (gap <= SECONDS_APART).fill_null(True),
    ).fill_null(False)
    # In a chain of records that each follow the one before, every second one is a reply.
    index = pl.int_range(pl.len())
    chain_start = pl.when(~follows).then(index).forward_fill()
    reply = ordered.select((index - chain_start) % 2 == 1).to_series()
    request = reply.shift(-1, fill_value=False)
    ordered = ordered.select(records.columns)
    merged = _merge(ordered.filter(request), ordered.filter(reply), client)
    return pl.concat([ordered.filter(~request & ~reply), merged]).sort("row")


def _merge(first: pl.DataFrame, second: pl.DataFrame, client: Client) -> pl.DataFrame:
    both = first.hstack(second.select(pl.all().name.prefix("other_")))
    later = (pl.col("other_start") - pl.col("start")).dt.total_microseconds() / 1e6
    # A SYN alone shows the client. Else the first sender opened the connection, unless this is the
    # middle of one or the clock is too coarse to tell. Then the client is the side with the higher port.
    midway = (pl.col("protocol") == TCP) & (pl.col("src_flags") & SYN == 0)
    by_port = (later == 0).fill_null(True) | midway.fill_null(False) | (client == "port")
    swap = (
        pl.when(_opens("src_flags", SYN | ACK) & _opens("other_src_flags"))
        .then(True)
        .when((_opens("src_flags") & _opens("other_src_flags", SYN | ACK)) | (client == "order"))
        .then(False)
        .when(by_port)
        .then(pl.col("other_src_port") > pl.col("src_port"))
        .otherwise(later < 0)
    )

    def of(initiator: bool, name: str) -> pl.Expr:
        return pl.when(swap.fill_null(False) == initiator).then(f"other_{name}").otherwise(name)

    lag = later.fill_null(0)
    duration = pl.max_horizontal(pl.col("duration"), lag + pl.col("other_duration")) - pl.min_horizontal(
        lag, 0
    )
    columns = {f"src_{name}": of(True, f"src_{name}") for name in _ENDS}
    columns |= {
        f"dst_{name}": of(name == "port", f"{'dst' if name == 'port' else 'src'}_{name}") for name in _ENDS
    }
    if "src_mac" in first:
        columns["src_mac"] = of(True, "src_mac")
    if "label" in first:
        columns["label"] = pl.coalesce(of(True, "label"), of(False, "label"))
    return both.with_columns(
        **columns,
        start=pl.min_horizontal("start", "other_start"),
        duration=duration.round(6),
        whole=True,
        reply=pl.concat_list("other_row"),
    ).select(first.columns)
