"""Runs the detector's behaviours over some logs, to learn which flows belong to findings and which are
ordinary.
"""

import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection import limits
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.incidents.families import OF_SYSTEM_LOGS
from fedids.detection.incidents.recording.evidence import Reputation
from fedids.detection.incidents.recording.pending import Pending
from fedids.detection.incidents.recording.samples import Flow
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.addresses import Home
from fedids.detection.peers import signs
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.state import marks
from fedids.detection.state.segments import OPENS
from fedids.detection.summaries import Summaries
from fedids.features.context import is_placed
from fedids.flows import ReadOptions
from fedids.flows.reading import Paths
from fedids.labelling.attempts import attempts_in, carriers, within
from fedids.labelling.doubtful_peers import DoubtfulPeers, Groups, identified, unlabelled_logs

# An event's finding is looked up by the fields in _KEYS, and its service by those in _SERVICE.
_KEYS = ("source", "target", "conversation", "dst_port", "protocol")
_SERVICE = ("network", "dst_port", "protocol")
# A service is ordinary if more hosts than this use it.
_FEW_USERS = 2
_INBOUND = pl.col("flags") & (events.FROM_HOME | events.TO_HOME) == events.TO_HOME
_FROM_LOGS = pl.col("detector").is_in(
    [topic for topic, one in BEHAVIOURS.items() if one.name in OF_SYSTEM_LOGS]
)


def _has(flags: int) -> pl.Expr:
    return pl.col("flags") & flags == flags


class Survey:
    def __init__(self, batches: Groups, home: Sequence[str] = ()) -> None:
        self._home, self.doubtful_peers = Home(home), DoubtfulPeers()
        summaries = Summaries()
        self._thresholds = summaries.thresholds
        pending = Pending(summaries, sys.maxsize)
        segments: dict[int, dict[str, Any]] = {}
        openings: dict[int, Flow] = {}
        # This lists the keys of each segment's flows. A rotation's flows share no key, so each one is
        # listed.
        members = [pl.DataFrame(schema=dict.fromkeys(("key", *_KEYS), pl.Int64))]

        attempts = [attempts_in(np.zeros(0, events.EVENT))]

        def take() -> None:
            for update in pending.take().updates:
                segments[update.key] = update.row | {"times": None}
                if update.opening:
                    openings[update.key] = update.opening
            members[:] = [pl.concat(members).unique()]

        for pieces, batch in identified(batches, self._home, summaries):
            self.doubtful_peers.add(pieces, batch)
            found, outcomes = pending.add(pieces, batch, summaries.observe(batch))
            members.append(_members(batch, found, outcomes))
            attempts.append(attempts_in(batch))
            if pending.flows >= BOUNDS.pending_flows:
                take()
        take()
        self._findings = _findings(segments, openings, summaries.knowledge).join(members[0], "key")
        self._attempts = within(pl.concat(attempts), self._findings.filter(_FROM_LOGS))
        rows = summaries.services.rows
        self._services = pl.DataFrame(
            {
                **{
                    name: rows[field].astype(np.int64)
                    for name, field in zip(_SERVICE, ("network", "port", "protocol"), strict=True)
                },
                "users": rows["values"].sum(axis=1),
                "suspect": rows["suspect"].copy(),
                "lasted": np.where(rows["first"] != 0, rows["expires"] - limits.USE_LASTS - rows["first"], 0),
            }
        ).unique(_SERVICE)
        self._hosts = int(summaries.hosts.rows["proven"].sum())

    @classmethod
    def of_logs(cls, paths: Paths, options: ReadOptions, home: Sequence[str] = ()) -> Self:
        with unlabelled_logs(paths, options) as groups:
            return cls(groups, home)

    def judge(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return, for each flow, the `family` of its strong finding if it has one, and whether it is
        `ordinary`.
        """
        if not is_placed(table):
            return pl.DataFrame(
                {"family": [None] * table.height, "ordinary": False},
                {"family": pl.String, "ordinary": pl.Boolean},
            )
        batch = events.events_of(table, self._home, "")
        flows = (
            _frame(batch, (*_KEYS, "network", "flags", "src_port"))
            .with_columns(start=batch["start"].copy(), end=batch["end"].copy())
            .with_row_index()
        )
        ordinary = (
            (pl.col("users") > _FEW_USERS)
            | (pl.col("lasted") >= self._thresholds.established_after)
            | _has(events.HOUSEKEEPING)
            | ~_has(events.UNICAST)
            | (_INBOUND & _has(events.ANSWERED) & ~_has(ports.LOGIN))
        )
        if self._hosts < self._thresholds.rare_among:  # Among so few hosts, every service is rare.
            ordinary |= ~_has(ports.UNUSUAL) | _has(events.TO_HOME | events.FROM_HOME | events.ANSWERED)
        covered = self._covered(flows)
        attacks = covered.filter(pl.col("strength") >= 1)
        strongest = attacks.sort(pl.col("family") != "unknown", "strength", "family").unique(
            "index", keep="last"
        )
        # However many hosts call it, a service is not ordinary once one of them has a strong finding there.
        of_a_vendor = pl.col("index").is_in(covered.remove("doubtful")["index"].implode())
        doubtful = pl.col("index").is_in(covered.filter("doubtful")["index"].implode())
        doubtful |= pl.col("suspect").fill_null(False) & ~of_a_vendor
        accused = pl.col("source").is_in(self._findings.filter("accuses")["source"].implode())
        return (
            flows.join(strongest.select("index", "family"), "index", "left", maintain_order="left")
            .join(self._services, _SERVICE, "left", maintain_order="left")
            .select(
                "family", ordinary=(ordinary & ~accused & ~doubtful & _has(events.PLACED)).fill_null(False)
            )
        )

    def _covered(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Return a row for each flow and each finding that the flow is a part of."""
        about = ("first", "last", "family", "strength", "doubtful")
        parts = [flows.clear().join(self._findings.select(about), how="cross")]
        for (detector,), findings in self._findings.remove(_FROM_LOGS).group_by("detector"):
            behaviour = BEHAVIOURS[detector]
            shared = behaviour.shared or ("conversation",)
            findings = findings.select(*shared, *about).unique()
            parts.append(
                flows.filter(_has(behaviour.flags))
                .join(findings, shared)
                .filter(pl.col("start").is_between(pl.col("first") - 0.1, pl.col("last")))
            )
        if self._attempts.height:
            parts.append(carriers(flows, self._attempts).with_columns(doubtful=True))
        return pl.concat(parts, how="diagonal")


def _frame(batch: np.ndarray, fields: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame({name: batch[name].astype(np.int64) for name in fields})


def _members(batch: np.ndarray, found: np.ndarray, outcomes: np.ndarray) -> pl.DataFrame:
    listed = [topic for topic, behaviour in BEHAVIOURS.items() if not behaviour.shared]
    wanted = (outcomes["why"] & OPENS > 0) | np.isin(found["detector"], listed)
    wanted |= batch["signs"][found["event"]] & signs.NAMED > 0  # A name may have many addresses.
    return (
        _frame(batch[found["event"][wanted]], _KEYS)
        .insert_column(0, pl.Series("key", outcomes["segment"][wanted]))
        .unique()
    )


def _findings(
    segments: dict[int, dict[str, Any]], openings: dict[int, Flow], knowledge: Knowledge
) -> pl.DataFrame:
    def described(key: int, row: dict[str, Any]) -> tuple[object, ...]:
        behaviour, reputation = BEHAVIOURS[row["detector"]], Reputation.of(row, openings[key], knowledge)
        strength, accomplices = reputation.lowered(row["weighed"]), row["context"][1]
        # The Internet's attempts are low because they are common, and not because they are in doubt.
        if behaviour.name in OF_SYSTEM_LOGS and not openings[key].from_home:
            strength = max(strength, 1.0)
        # A vendor's service is the one thing that clears a finding's flows. What many hosts do does not.
        doubtful = not reputation.vendor
        # All of a host's flows stay unlabelled if it shows more than the weakest sign by itself, or if it is
        # probing.
        own = strength > limits.LEAST_STRENGTH and not accomplices
        accuses = strength >= 1 or own or row["grouping"] == marks.MANY
        family = marks.FAMILIES[behaviour.kind.family] if behaviour.teachable else "unknown"
        if (
            openings[key].signs & signs.PROXIED
        ):  # The client's other requests go to the same address and port.
            family = "unknown"
        return key, row["detector"], row["first"], row["last"], family, strength, doubtful, accuses

    schema = {
        **dict.fromkeys(("key", "detector"), pl.Int64),
        **dict.fromkeys(("first", "last"), pl.Float64),
        **{"family": pl.String, "strength": pl.Float64},
        **dict.fromkeys(("doubtful", "accuses"), pl.Boolean),
    }
    return pl.DataFrame([described(*item) for item in segments.items()], schema, orient="row")
