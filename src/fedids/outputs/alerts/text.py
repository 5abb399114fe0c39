"""A line for people."""

from fedids.core.text import printable
from fedids.detection.incidents import Incident


def render(incident: Incident) -> str:
    line = f"{incident.last:%Y-%m-%d %H:%M:%S}Z {incident.severity:<8} {incident.id} {incident.summary}"
    return printable(f"{line} Hosts: {', '.join(incident.hosts)}" if incident.hosts else line)
