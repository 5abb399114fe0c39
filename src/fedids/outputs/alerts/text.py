"""Writes an alert as one line for people to read."""

from dataclasses import replace

from fedids.core.text import printable
from fedids.detection.incidents.descriptions import description_of, details_of, facts_of
from fedids.detection.incidents.incident import Incident


def render(incident: Incident) -> str:
    line = f"{incident.last:%Y-%m-%d %H:%M:%S}Z {incident.severity:<8} {incident.id} {incident.summary}"
    if host := description_of(replace(incident, asset=None)):
        line += f" Host: {host}."
    if facts := facts_of(incident.asset):
        line += f" Asset: {', '.join(facts)}."
    if incident.case:
        line += f" Case: {incident.case}."
    for detail in details_of(incident.evidence[0]) if incident.evidence else ():
        line += f" {detail[0].upper()}{detail[1:]}."
    return printable(f"{line} Hosts: {', '.join(incident.hosts)}" if incident.hosts else line)
