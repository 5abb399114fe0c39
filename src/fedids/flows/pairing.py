"""Joins NetFlow's one-way records into connections.

A record is the reply to the one before it with the same two endpoints, if that one runs the other way, is
near in time and in the input, and is not itself a reply. This looks only backwards, so the size of
batches cannot change it.
"""

import polars as pl

from fedids.flows.format import ICMP, SYN, TCP, connection_state, tcp_state
from fedids.flows.record import COMMON, RECORD

RECORDS_APART = 50_000
SECONDS_APART = 60

_NEEDED = {**RECORD, "src_flags": pl.Int64(), "dst_flags": pl.Int64(), "reply": pl.UInt64()}
_ENDS = ("ip", "port", "packets", "bytes", "flags")


class Pairer:
    def __init__(self) -> None:
        self._held: pl.DataFrame | None = None
        self._newest = 0
        self._newest_at_flush = -1

    @property
    def held(self) -> int:
        return 0 if self._held is None else self._held.height

    def add(self, records: pl.DataFrame) -> pl.DataFrame:
        """The connections that no later record can change, each with the position of its `reply`."""
        self._newest = records["row"][-1] if records.height else self._newest
        lacking = {name: dtype for name, dtype in _NEEDED.items() if name not in records}
        records = records.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in lacking.items())
        records = records.with_columns(whole=(pl.col("dst_packets") > 0).fill_null(False))
        self._held = _pair(records if self._held is None else pl.concat([self._held, records]))
        return self._release(self._newest - RECORDS_APART)

    def flush(self, keep_recent: bool) -> pl.DataFrame:
        given_up = self._newest_at_flush if keep_recent else self._newest
        self._newest_at_flush = self._newest
        return self._release(given_up)

    def _release(self, given_up: int) -> pl.DataFrame:
        """All that comes before the first record which is later than `given_up` and may still get a reply."""
        assert self._held is not None
        waiting = (~self._held["whole"] & (self._held["row"].cast(pl.Int64) > given_up)).arg_true()
        count = waiting[0] if len(waiting) else self._held.height
        ready, self._held = self._held[:count], self._held[count:]
        by_flags = tcp_state(pl.col("src_flags"), pl.col("dst_flags"))
        ready = ready.with_columns(
            state=connection_state(pl.col("protocol"), pl.col("dst_packets"), by_flags)
        )
        return ready.select("row", "reply", *(name for name in (*COMMON, "sensor") if name in ready))


def _pair(records: pl.DataFrame) -> pl.DataFrame:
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
    merged = _merge(ordered.filter(request), ordered.filter(reply))
    return pl.concat([ordered.filter(~request & ~reply), merged]).sort("row")


def _merge(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
    both = first.hstack(second.select(pl.all().name.prefix("other_")))
    later = (pl.col("other_start") - pl.col("start")).dt.total_microseconds() / 1e6
    # The first sender opened the connection, unless this is the middle of one or the clock is too coarse
    # to tell. Then the client is the side with the higher port.
    midway = (pl.col("protocol") == TCP) & (pl.col("src_flags") & SYN == 0)
    by_port = (later == 0).fill_null(True) | midway.fill_null(False)
    swap = pl.when(by_port).then(pl.col("other_src_port") > pl.col("src_port")).otherwise(later < 0)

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
    if "label" in first:
        columns["label"] = pl.coalesce(of(True, "label"), of(False, "label"))
    return both.with_columns(
        **columns,
        start=pl.min_horizontal("start", "other_start"),
        duration=duration.round(6),
        whole=True,
        reply="other_row",
    ).select(first.columns)
