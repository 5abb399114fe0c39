"""What the behaviours share: picking groups of contacts, and weighing them by what is ordinary here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fedids.core.text import counted
from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.incidents import SEVERITIES
from fedids.detection.traffic import Traffic

Row = dict[str, Any]
START = pl.col("start")
_DESCRIBING = (
    "source",
    "target",
    "src_ip",
    "dst_ip",
    "dst_port",
    "protocol",
    "network",
    "from_home",
    "to_home",
)


def having(
    contacts: pl.DataFrame, by: Sequence[str], condition: pl.Expr, among: pl.DataFrame | None = None
) -> pl.DataFrame:
    """The contacts of the groups that meet a condition, in these contacts or `among` others."""
    groups = (
        (contacts if among is None else among).lazy().group_by(by).agg(met=condition).filter("met").collect()
    )
    if groups.is_empty():
        return contacts.clear()
    return matching(contacts, groups, by)


def matching(contacts: pl.DataFrame, others: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """A semi join that is quick where few contacts have the others' values in the first of these columns."""
    likely = pl.col(by[0]).is_in(others[by[0]].implode(), nulls_equal=True)
    if len(by) == 1:
        return contacts.filter(likely)
    rows = contacts.select(likely.arg_true()).to_series().alias("row")
    keys = contacts[by][rows].with_columns(rows)
    return contacts[keys.join(others[by], by, "semi", nulls_equal=True, maintain_order="left")["row"]]


def summarised(contacts: pl.DataFrame, by: Sequence[str], least: int = 1, **figures: pl.Expr) -> pl.DataFrame:
    """A row for each group that has something new and `least` contacts, with these figures and the usual."""
    if least > 1:
        contacts = having(contacts, by, pl.len() >= least)
    return (
        contacts.group_by(by, maintain_order=True)
        .agg(
            *(pl.col(name).first() for name in _DESCRIBING if name not in by),
            new=pl.col("new").any(),
            flows=pl.len(),
            first=START.min(),
            last=START.max(),
            **figures,
        )
        .filter("new")
        .with_columns(span=pl.col("last") - pl.col("first"))
    )


def each(
    chosen: pl.DataFrame, contacts: pl.DataFrame, by: Sequence[str]
) -> Iterator[tuple[Row, pl.DataFrame]]:
    """The chosen groups, each with its contacts."""
    if chosen.height:
        numbers = chosen.select(by).with_row_index("group")
        own = contacts.join(numbers, by, nulls_equal=True, maintain_order="left").sort(
            "group", maintain_order=True
        )
        ends = own["group"].search_sorted(numbers["group"], side="right").to_list()
        own = own.drop("group")
        for row, start, end in zip(chosen.iter_rows(named=True), [0, *ends], ends, strict=False):
            yield row, own.slice(start, end - start)


def most_within(times: pl.Series, seconds: float) -> int:
    """The most of these times that lie within any stretch of that length."""
    ordered = times.sort().to_numpy()
    return int((ordered.searchsorted(ordered + seconds) - np.arange(len(ordered))).max(initial=0))


def service_of(row: Row) -> str:
    return wording.service(row["dst_ip"], row["dst_port"], row["protocol"])


def weighed(finding: Finding, row: Row, traffic: Traffic) -> Finding:
    """The finding in the light of who else uses its service, and since when. See `Traffic.with_standing`."""
    strength, users, first_used = finding.strength, row["users"], row["first_used"] or row["first"]
    notes = [f"{counted(users, 'other host')} here also {'uses' if users == 1 else 'use'} it"]
    if not users:
        notes = ["no other host here uses it"] if traffic.hosts > 1 else []
        strength += limits.RARE_BONUS * (traffic.hosts >= limits.RARE_AMONG)
    age = row["last"] - first_used
    if age >= limits.ESTABLISHED_AFTER and not row["suspect"]:
        strength *= limits.ESTABLISHED_SHARE
        notes.append(f"it has been used here for {wording.span(age)}")
    elif first_used - traffic.watched_since >= limits.NEW_AFTER and age < limits.ESTABLISHED_AFTER:
        strength += limits.NEW_BONUS
        notes.append("it had not been used here before")
    strength *= limits.step(users, limits.SHARED_SERVICE, 1.0)
    if row["source"] in traffic.gateways:
        strength *= limits.GATEWAY_SHARE
        notes.append("the source acts as a gateway, so look behind it")
    return replace(finding, strength=strength, users=users, text="; ".join([finding.text, *notes]))


def vouched_for(finding: Finding, traffic: Traffic) -> Finding:
    """One step of severity lower if other sites hold its service to be ordinary, but never dropped."""
    vouch = traffic.usage.vouches.of(finding.peer or "", finding.port, finding.flows["start"][-1])
    if vouch is None:
        return finding
    if finding.strength < 1:
        return replace(finding, text=f"{finding.text}; {vouch.why}")
    # As if it had been reported in full. Otherwise a week would make it established, and that would drop it.
    traffic.usage.suspect([finding.flows])
    lower = finding.strength - 1 if finding.strength < len(SEVERITIES) else len(SEVERITIES) - 2
    text = f"{finding.text}; its severity is one step lower because {vouch.why}"
    return replace(finding, strength=max(lower, limits.LEAST_STRENGTH), text=text)


def unusual_port(row: Row, traffic: Traffic) -> bool:
    """For a row with the figure `unusual`. A host that shares files meets any port, but its peers change."""
    passing = row["source"] in traffic.peer_to_peer and row["span"] < limits.PERSISTENT_SPAN
    return bool(row["unusual"]) and not passing
