"""A line for people."""

from fedids.detection.incidents import Incident


def render(incident: Incident) -> str:
    return printable(
        f"{incident.last:%Y-%m-%d %H:%M:%S}Z {incident.severity:<8} {incident.id} {incident.summary}"
    )


def printable(text: str) -> str:
    """Without the control characters through which a log could command a terminal or forge a line."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
