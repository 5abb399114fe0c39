"""What a model adds to the behaviours on a site's own logs: hosts named only or sooner, and false alarms."""

import tempfile
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from fedids.core.text import counted
from fedids.detection import wording
from fedids.detection.engine import Engine
from fedids.detection.incidents import OF_THE_MODEL, Evidence
from fedids.detection.incidents.hosts import ranked_hosts
from fedids.detection.incidents.samples import moment
from fedids.detection.limits import FLOWS_TO_A_PEER
from fedids.detection.store import Store
from fedids.flows import Flows, ReadOptions, stream_flows
from fedids.flows.parser import join
from fedids.flows.reading import Paths
from fedids.models.model import Model

# The behaviours are asked again this long after the model named a host, to bound how much later they are.
_DELAYS = [timedelta(minutes=minutes) for minutes in (10, 30, 60, 180, 600)]
_TIMED_HOSTS, _LISTED, _BATCH, _MOST_FLOWS = 4, 3, 50_000, 500_000


@dataclass(frozen=True)
class Gain:
    only: Sequence[tuple[str, str]]
    """The hosts that only the model names, each with the title of its evidence."""
    sooner: Sequence[tuple[str, str, int]]
    """Those that the behaviours name too, but at least this many minutes later."""
    hosts_alone: int
    false_added: int | None = None
    """Of the hosts named only with the model, how many are known to be clean. None where nobody knows."""
    false_saved: int | None = None
    trained_on_these: bool = True

    def sentences(self) -> list[str]:
        said = [f"Alone, the behaviours name {counted(self.hosts_alone, 'host')} in these logs."]
        if self.only:
            hosts = wording.listed([f"{host} ({title.lower()})" for host, title in self.only], _LISTED)
            said.append(f"Only the shared model names {hosts}.")
        for host, _, minutes in self.sooner[:_LISTED]:
            said.append(f"The shared model names {host} at least {wording.span(minutes * 60)} sooner.")
        if not (self.only or self.sooner):
            said.append("The shared model names no other host, and none sooner.")
        if self.only:
            unknown = "Nobody has judged whether those are false alarms."
            said.append(
                unknown
                if self.false_added is None
                else f"It adds {counted(self.false_added, 'false alarm')}."
            )
        if self.false_saved:
            said.append(f"It saves {counted(self.false_saved, 'false alarm')} of the model before it.")
        if self.sooner and self.trained_on_these:
            said.append("It also trained on these logs, so expect less on a new infection.")
        return said


def latest_flows(paths: Paths, options: ReadOptions) -> Flows | None:
    """The end of some logs, in one format. None unless their flows have times and addresses."""
    batches: deque[Flows] = deque()
    for flows in stream_flows(paths, replace(options, quiet=True, salvage=True)):
        if flows.table.height and not {"start", "src_ip", "dst_ip"} <= set(flows.table.columns):
            return None
        batches.extend([flows] if flows.table.height else [])
        while sum(batch.table.height for batch in batches) > _MOST_FLOWS and len(batches) > 1:
            batches.popleft()
    return join([batch for batch in batches if batch.format == batches[-1].format]) if batches else None


def gain_of(
    model: Model,
    flows: Flows,
    home: Sequence[str] = (),
    clean: Collection[str] | None = None,
    before: Model | None = None,
) -> Gain:
    """`clean` lists the hosts that labels or verdicts clear, and `before` is the model that the site had."""
    joined = _named(model, flows, home)[0]
    by_model = {
        host: _when(evidence)
        for host, evidence in joined.items()
        if any(e.detector in OF_THE_MODEL for e in evidence)
    }
    timed = dict(list(by_model.items())[:_TIMED_HOSTS])
    looks = sorted({time + delay for time in timed.values() for delay in _DELAYS})
    alone, named_at = _named(None, flows, home, looks)
    sooner = [
        (host, joined[host][0].title, max(missed) // timedelta(minutes=1))
        for host, time in timed.items()
        if host in alone
        if (missed := [delay for delay in _DELAYS if host not in named_at.get(time + delay, [host])])
    ]
    only = [(host, joined[host][0].title) for host in joined if host not in alone]
    gain = Gain(only, sooner, len(alone))
    if clean is None:
        return gain
    saved = len((_named(before, flows, home)[0].keys() - joined.keys()) & set(clean)) if before else None
    return replace(gain, false_added=sum(host in clean for host, _ in only), false_saved=saved)


def _when(evidence: Iterable[Evidence]) -> datetime:
    """When the model had seen enough flows, or else the latest that it can have been."""

    def enough(item: Evidence) -> float:
        undrawn = item.count - len(item.times)
        return item.times[max(min(FLOWS_TO_A_PEER, item.count) - 1 - undrawn, 0)]

    return moment(min(enough(item) for item in evidence if item.detector in OF_THE_MODEL))


def _named(
    model: Model | None, flows: Flows, home: Sequence[str], looks: Sequence[datetime] = ()
) -> tuple[dict[str, list[Evidence]], Mapping[datetime, Collection[str]]]:
    """The hosts named in the end, with their strong evidence, and those named at each look before it."""
    table = flows.table.drop_nulls("start")
    looks = [look for look in looks if (table["start"] > look).any()]
    stage = pl.Series(looks, dtype=table["start"].dtype).search_sorted(table["start"])
    seen: list[dict[str, list[Evidence]]] = []
    with tempfile.TemporaryDirectory(prefix="fedids-") as folder, Store(folder, create=True) as store:
        engine = Engine(model, store, durable=False, home=home)
        for number in range(len(looks) + 1):
            for batch in table.filter(stage == number).iter_slices(_BATCH):
                engine.observe([replace(flows, table=batch)])
            engine.commit()
            seen.append(
                {
                    host.address: sorted(
                        (
                            item
                            for one in host.incidents
                            for item in one.evidence
                            if item.strength >= min(one.strongest, 1) > 0
                        ),
                        key=lambda item: -item.strength,
                    )
                    for host in ranked_hosts(store.incidents(limit=-1))
                    if host.severity != "low" and host.weight
                }
            )
    return seen[-1], dict(zip(looks, seen, strict=False))
