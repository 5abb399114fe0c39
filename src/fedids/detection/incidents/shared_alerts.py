"""The one alert that an outbreak's later hosts share. It is made from their incidents when it is sent."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from fedids.core.text import counted
from fedids.detection.incidents.incident import Incident, parsed
from fedids.detection.incidents.search import sort_key

# The pause between two revisions of a shared alert doubles, from the first number of seconds to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 900.0
_PEERS = 10

_MEMBERS = """SELECT body FROM outbreak_members JOIN incidents ON id = incident
    WHERE outbreak = ? AND shared = 1"""
_CASES = _MEMBERS.replace("body", "DISTINCT case_id")


def pause_after(revision: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(revision - 1, 32), _LONGEST_PAUSE)


def shared_alert(run: Callable[..., list[Any]], outbreak: str, queued: Incident) -> Incident:
    """Build an outbreak's alert from its hosts' incidents. `run` runs a query in the store.

    `queued` is the outbox's copy of one host's incident, which has the alert's revision.
    """
    members = sorted(_member(body) for (body,) in run(_MEMBERS, outbreak))
    if not members:
        return queued
    _, _, bodies, listed, counts, firsts, lasts, peers, ports, names, sensors = zip(*members, strict=True)
    hosts, example = tuple(dict.fromkeys(listed)), Incident.from_json(bodies[0])
    query = "SELECT count(DISTINCT host) FROM outbreak_members WHERE outbreak = ?"
    total = max(run(query, outbreak)[0][0], len(hosts))
    first, last = min(map(datetime.fromisoformat, firsts)), max(map(datetime.fromisoformat, lasts))
    flows = Counter[str]()
    for peer, name, count in zip(peers, names, counts, strict=True):
        if peer or name:
            flows[peer or name] += count
    # One name at many addresses is one peer, and so are many names at one address.
    name = _common(names if len(flows) != 1 else tuple(filter(None, names)))
    one_peer = bool(name) or len(flows) == 1
    leading = example.evidence[0]
    towards = f", towards {len(flows):,} different peers" if flows and not one_peer else ""
    evidence = replace(
        leading,
        text=f"this was seen on {counted(total, 'host')}{towards}, and this alert stands for {len(hosts):,} "
        f"of them. For example, on {example.host}: {leading.text}",
        count=sum(counts),
        first=first,
        last=last,
        peer=_common(peers),
        port=_common(ports),
        name=name,
        network=leading.network if len(flows) == 1 else None,
        numbers={"hosts": total},
    )
    return Incident(
        *(outbreak, example.family, None, "many", example.severity, sum(counts), first, last),
        *(example.score, example.model),
        notes=example.notes if one_peer else (),
        peers=dict(flows.most_common(_PEERS)),
        revision=queued.revision,
        evidence=(evidence,),
        home=True,
        sensors=tuple(sorted({sensor for some in sensors for sensor in some})),
        hosts=hosts,
        host_count=len(hosts),
        tenant=example.tenant,
        case=_common(tuple(case for (case,) in run(_CASES, outbreak))),
    )


def _member(body: str) -> tuple[Any, ...]:
    """Take from a stored incident what the alert needs, in a tuple that sorts by host."""
    fields = parsed(body)
    return (
        *(sort_key(fields["host"]), fields["id"], body),
        *(fields[name] for name in ("host", "count", "first", "last")),
        *(fields["evidence"][0][name] for name in ("peer", "port", "name")),
        fields["sensors"],
    )


def _common(values: tuple[Any, ...]) -> Any:
    """Return the value that all the hosts have, or None if they differ."""
    return values[0] if len(set(values)) == 1 else None
