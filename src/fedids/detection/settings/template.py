"""Writing the default settings as a commented file that a site can edit."""

import json
from collections.abc import Iterator

from pydantic import BaseModel

from fedids.detection.settings import Settings

_HEAD = """\
# Settings for: fedids detect --settings FILE
# Every value here is the default. Delete the lines that you do not change, and they follow later releases.
# Times are in seconds, and sizes in bytes. Paths of files are relative to this file.
"""
_ABOUT = {
    "roles": 'Hosts earn these roles in hours, or have them at once by resolver = ["10.0.0.53"] and so on.',
    "lists": 'These add to the built-in lists, as in well_known = ["vendor.example", "198.51.100.0/24"].',
    "thresholds": "Counts are within a day unless said.",
    "thresholds.weights": "Each sign adds this to a finding's score, in which 1 is medium and 2 is high.",
}
EXAMPLES = """\
[tenants.west]
sensors = ["west-*"]  # by the sensor's name in the log
paths = ["logs/west"]  # or by the log's path, or a folder above it
home = ["10.20.0.0/16"]  # the default is the site's --home
roles.resolver = ["10.20.0.53"]

[[rules]]
name = "Remote desktop to many hosts"
event = "connection"  # or lookup, handshake or request
direction = "internal"  # or outbound or inbound
ports = [3389, "5900-5910"]
except_sources = ["10.0.9.0/24"]
key = ["source"]  # any of source, destination, port, name and domain
distinct = "destination"  # without this, events are counted
count = 5
window = 600
severity = "high"
family = "exploit"

[[rules]]
name = "Unapproved remote access tool"
event = "lookup"
names = ["*.remote-tool.example"]
"""


def template() -> str:
    defaults = Settings()
    tables = (
        line for name in ("roles", "lists", "thresholds") for line in _table(name, getattr(defaults, name))
    )
    examples = (f"# {line}" if line else "" for line in EXAMPLES.splitlines())
    version = f"format_version = {defaults.format_version}"
    about = "# There are no tenants or rules by default. To use an example, remove the # before its lines."
    return "\n".join([_HEAD, version, "", about, "", *examples, *tables, ""])


def _table(title: str, values: BaseModel) -> Iterator[str]:
    yield from ("", f"# {_ABOUT[title]}", f"[{title}]")
    inner = {name: value for name, value in values if isinstance(value, BaseModel)}
    for name, value in values:
        if name not in inner:
            whole = isinstance(value, float) and value.is_integer()
            yield f"# {type(values).model_fields[name].description}"
            yield f"{name} = {json.dumps(int(value) if whole else value)}"
    for name, value in inner.items():
        yield from _table(f"{title}.{name}", value)
