"""A line for people."""

from fedids.core.text import printable
from fedids.detection.incidents import Incident
from fedids.detection.incidents.descriptions import description_of, details_of


def render(incident: Incident) -> str:
    line = f"{incident.last:%Y-%m-%d %H:%M:%S}Z {incident.severity:<8} {incident.id} {incident.summary}"
    if host := description_of(incident):
        line += f" Host: {host}."
    if asset := incident.asset:
        owner, importance = (
            asset.owner and f"owner {asset.owner}",
            asset.importance and f"{asset.importance} importance",
        )
        line += f" Asset: {', '.join(filter(None, [asset.name, owner, importance]))}."
    if incident.case:
        line += f" Case: {incident.case}."
    for detail in details_of(incident.evidence[0]) if incident.evidence else ():
        line += f" {detail[0].upper()}{detail[1:]}."
    return printable(f"{line} Hosts: {', '.join(incident.hosts)}" if incident.hosts else line)
