"""The one alert that an outbreak's later hosts share. It is made from their incidents when it is sent."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from fedids.core.text import counted
from fedids.detection.incidents import Incident
from fedids.detection.incidents.search import sort_key

# These are the seconds between two revisions of a shared alert, which double from the first to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 900.0
_PEERS = 10

_MEMBERS = """SELECT members.host, id,
    json_extract(body, '$.count', '$.first', '$.last', '$.evidence[0].peer', '$.evidence[0].port',
        '$.evidence[0].name', '$.sensors')
    FROM outbreak_members AS members JOIN incidents ON id = incident WHERE outbreak = ? AND shared = 1"""


def pause_after(revision: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(revision - 1, 32), _LONGEST_PAUSE)


def shared_alert(run: Callable[..., list[Any]], outbreak: str, queued: Incident) -> Incident:
    """`run` queries the store. `queued` is the outbox's copy of one host's incident, with the revision."""
    members = sorted(run(_MEMBERS, outbreak), key=lambda member: (sort_key(member[0]), member[1]))
    if not members:
        return queued
    hosts = tuple(dict.fromkeys(host for host, _, _ in members))
    counts, firsts, lasts, peers, ports, names, sensors = zip(
        *(json.loads(values) for _, _, values in members), strict=True
    )
    # The example is the first host's, unless that has moved on since the list was read.
    query = "SELECT body FROM incidents JOIN outbreak_members ON incident = id WHERE id = ? AND outbreak = ?"
    example = next((Incident.from_json(body) for (body,) in run(query, members[0][1], outbreak)), queued)
    query = "SELECT count(DISTINCT host) FROM outbreak_members WHERE outbreak = ?"
    total = max(run(query, outbreak)[0][0], len(hosts))
    first, last = min(map(datetime.fromisoformat, firsts)), max(map(datetime.fromisoformat, lasts))
    flows = Counter[str]()
    for peer, count in zip(peers, counts, strict=True):
        if peer:
            flows[peer] += count
    leading = example.evidence[0]
    towards = f", towards {len(flows):,} different peers" if len(flows) > 1 else ""
    evidence = replace(
        leading,
        text=f"this was seen on {counted(total, 'host')}{towards}, and this alert stands for {len(hosts):,} "
        f"of them. For example, on {example.host}: {leading.text}",
        count=sum(counts),
        first=first,
        last=last,
        peer=_common(peers),
        port=_common(ports),
        name=_common(names if len(flows) != 1 else tuple(filter(None, names))),
        numbers={"hosts": total},
    )
    return Incident(
        *(outbreak, example.family, None, "many", example.severity, sum(counts), first, last),
        *(example.score, example.model),
        notes=example.notes if len(flows) == 1 else (),
        peers=dict(flows.most_common(_PEERS)),
        revision=queued.revision,
        evidence=(evidence,),
        home=True,
        sensors=tuple(sorted({sensor for some in sensors for sensor in some or ()})),
        hosts=hosts,
        host_count=len(hosts),
    )


def _common(values: tuple[Any, ...]) -> Any:
    """Give the value that all the hosts have, or None if they differ."""
    return values[0] if len(set(values)) == 1 else None
