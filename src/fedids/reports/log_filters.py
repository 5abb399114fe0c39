"""Filters that find an incident's flows in the site's own logs. Only parsed addresses go into them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from fedids.core.addresses import Network, parse_network
from fedids.core.times import utc
from fedids.detection.incidents.families import OF_DNS
from fedids.detection.incidents.incident import PEERS, Incident
from fedids.detection.incidents.triage.scopes import findings_of
from fedids.detection.ingest.ports import DNS
from fedids.detection.peers.name_patterns import NamePattern

_JQ_TIME = '(.ts | if type == "string" then .[0:19] + "Z" | fromdate else . end) as $t'
# With more alternatives than this, a filter is too long to use, and asks only for the hosts and the time.
_MOST_TERMS = 40


@dataclass(frozen=True)
class _Term:
    """Matches flows from any of the `sources` to any of the `targets`. An empty side matches any address."""

    sources: tuple[Network, ...]
    targets: tuple[Network, ...]
    port: int | None


def log_filters(incidents: Sequence[Incident]) -> dict[str, str]:
    """Give a filter for each kind of tool. It finds at least the findings' flows, and may find a few more."""
    terms = list(dict.fromkeys(term for incident in incidents for term in _terms_of(incident)))
    if len(terms) > _MOST_TERMS:
        terms = _widened(terms)
    if not terms or not all(term.sources or term.targets for term in terms):
        return {}
    first = math.floor(min(one.first for one in incidents).timestamp())
    last = math.ceil(max(one.last for one in incidents).timestamp())
    start, end = (utc(time) for time in (first, last))
    zeek = _joined(terms, partial(_awk, "$3"), partial(_awk, "$5"), "$6 == {}", "&&", "||")
    jq = _joined(terms, partial(_jq, "orig"), partial(_jq, "resp"), '.["id.resp_p"] == {}', "and", "or")
    nfdump = _joined(terms, "src net {}".format, "dst net {}".format, "dst port {}", "and", "or")
    ecs = _joined(
        terms, 'source.ip: "{}"'.format, 'destination.ip: "{}"'.format, "destination.port: {}", "and", "or"
    )
    splunk = _joined(terms, 'src_ip="{}"'.format, 'dest_ip="{}"'.format, "dest_port={}", "AND", "OR")
    return {
        "Zeek": f"awk -F'\\t' '$1 >= {first} && $1 <= {last} && {zeek}' conn.log",
        "Zeek, in JSON": f"jq -c '{_JQ_TIME} | select($t >= {first} and $t <= {last} and {jq})' conn.log",
        "nfdump": f"TZ=UTC nfdump -R . -t {start:%Y/%m/%d.%H:%M:%S}-{end:%Y/%m/%d.%H:%M:%S} '{nfdump}'",
        "Kibana": f'@timestamp >= "{start.isoformat()}" and @timestamp <= "{end.isoformat()}" and {ecs}',
        "Splunk": f"earliest={first} latest={last + 1} {splunk}",
    }


def _terms_of(incident: Incident) -> Iterable[_Term]:
    own = _networks(incident.addresses or [incident.host])
    for item in findings_of(incident):
        ends = [*item.ends, item.peer]
        # Through a proxy, or with too many ends to list, only the range can be told.
        is_listed = len(item.ends) < PEERS and not any(NamePattern.parse(end) for end in ends if end)
        others = (_networks(ends) if is_listed else ()) or _networks([item.range])
        if item.detector in OF_DNS:
            yield _Term(own, (), DNS)
        elif incident.role == "source":
            yield _Term(own, others, item.port if others or not item.name else None)
        else:
            yield _Term(others, own, item.port)


def _widened(terms: Sequence[_Term]) -> list[_Term]:
    """Keep only the side that has fewer addresses."""
    sides = [[_Term(t.sources, (), None) for t in terms], [_Term((), t.targets, t.port) for t in terms]]
    usable = [list(dict.fromkeys(side)) for side in sides if all(t.sources or t.targets for t in side)]
    return min(usable, key=len, default=[])


def _networks(texts: Iterable[str | None]) -> tuple[Network, ...]:
    networks = (parse_network(text) for text in texts)
    return tuple(dict.fromkeys(network for network in networks if network and network.prefixlen))


def _awk(column: str, network: Network) -> str:
    if network.num_addresses == 1:
        return f'{column} == "{network[0]}"'
    return f"{column} ~ /^{_start_of(network).replace('.', '[.]')}/"


def _jq(end: str, network: Network) -> str:
    if network.num_addresses == 1:
        return f'.["id.{end}_h"] == "{network[0]}"'
    return f'(.["id.{end}_h"] | startswith("{_start_of(network)}"))'


def _start_of(network: Network) -> str:
    """Give the text that all of a network's addresses begin with, for the tools that know no networks."""
    if network.version == 4:
        return "".join(f"{octet}." for octet in str(network[0]).split(".")[: network.prefixlen // 8])
    groups = (int(group, 16) for group in network[0].exploded.split(":")[: network.prefixlen // 16])
    return "".join(f"{group:x}:" for group in takewhile(bool, groups))  # zeros may be left out


def _joined(
    terms: Sequence[_Term],
    source: Callable[[Network], str],
    target: Callable[[Network], str],
    port: str,
    both: str,
    either: str,
) -> str:
    def group(parts: Iterable[str], word: str) -> str:
        parts = [part for part in parts if part]
        return f"({f' {word} '.join(parts)})" if len(parts) > 1 else "".join(parts)

    def text_of(term: _Term) -> str:
        sides = group(map(source, term.sources), either), group(map(target, term.targets), either)
        return group([*sides, "" if term.port is None else port.format(term.port)], both)

    return group(map(text_of, terms), either)
