"""Migrating the incidents of states before format version 5, whose evidence did not say where its
flows went.
"""

import re
from dataclasses import replace

from fedids.detection.incidents.families import CLASSIFIERS, INDICATOR, OF_DNS
from fedids.detection.incidents.incident import Evidence, Incident

# These behaviours have too many other ends to list, or none.
_WITHOUT_ENDS = ("sweep", "bulk-mail", "lateral-movement", "background", "flood", *OF_DNS)


def with_ends(incident: Incident) -> Incident:
    """Give each finding the incident's peers that no other finding has, and the facts in its text."""
    of_flows = [item for item in incident.evidence if item.detector in (*CLASSIFIERS, INDICATOR, "anomaly")]
    taken = {item.peer for item in incident.evidence if item not in of_flows}

    def placed(item: Evidence) -> Evidence:
        if item.detector == "sweep" and not item.peer:
            return replace(item, to_home=" home hosts " in item.text)
        if item.detector == "lateral-movement" and (found := re.search(r"ports \(([\d, ]+)\)", item.text)):
            return replace(item, ports=tuple(map(int, found[1].split(","))))
        if item.detector == "generated-names" and (
            found := re.search(r"such as [^.\s]+(\.[^\s;]+)", item.text)
        ):
            return replace(item, about=f"under {found[1]}")
        if item.detector in _WITHOUT_ENDS or item.name or (item.peer and item not in of_flows):
            return item
        ends = {peer: flows for peer, flows in incident.peers.items() if peer not in taken}
        return replace(item, ends=ends or incident.peers)

    return replace(incident, evidence=tuple(map(placed, incident.evidence)))
