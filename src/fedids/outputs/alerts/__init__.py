"""The table of alert formats.

Each turns an incident into one line, and escapes any text that came from a log.
"""

from collections.abc import Callable

from fedids.detection.incidents.incident import Incident
from fedids.outputs.alerts import cef, ecs, eve, ocsf, text

Format = Callable[[Incident], str]

FORMATS: dict[str, Format] = {
    "ecs": ecs.render,
    "ocsf": ocsf.render,
    "eve": eve.render,
    "cef": cef.render,
    "text": text.render,
}
