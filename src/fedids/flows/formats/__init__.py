"""The table of formats. The first format that recognises a header reads the input."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.plugins import Registry
from fedids.flows.field_map import read_mapping
from fedids.flows.format import Format
from fedids.flows.formats import (
    argus,
    cicflowmeter,
    cloud,
    collectors,
    common,
    firewalls,
    netflow_v2,
    nfdump,
    nfstream,
    nsl_kdd,
    siem,
    suricata,
    table,
    ton_iot,
    unsw_nb15,
    zeek,
)
from fedids.flows.shapes.shape import FormatHints, Header

_TOOLS = (
    zeek.FORMAT,
    zeek.NAMES_FORMAT,
    suricata.NETFLOW,
    suricata.FORMAT,
    argus.FORMAT,
    nfstream.FORMAT,
    nfdump.CIDDS,
    nfdump.FORMAT,
    collectors.GOFLOW2,
    collectors.NPROBE,
    collectors.PMACCT,
    collectors.SILK,
    cicflowmeter.PYTHON,
    cicflowmeter.JAVA,
    netflow_v2.FORMAT,
    unsw_nb15.FORMAT,
    nsl_kdd.FORMAT,
    ton_iot.FORMAT,
    cloud.AWS,
    cloud.AZURE,
    cloud.GCP,
    firewalls.FORTIGATE,
    firewalls.PAN_OS,
    siem.SECURITY_ONION,
    siem.ECS,
    siem.SPLUNK_CIM,
)
BUILT_IN = (common.reading_columns_of(_TOOLS), *_TOOLS)
FORMATS: Registry[Format] = Registry("format", {format.name: format for format in (*BUILT_IN, table.FORMAT)})

_log = logging.getLogger("fedids")


class Catalogue:
    """The formats in the order in which they are tried: a user's mapping, built-in ones, then plug-ins."""

    def __init__(self, mapping: Path | None = None) -> None:
        added = filter(None, (_plug_in(name) for name in FORMATS if name not in FORMATS.built_in))
        self._formats = [*([read_mapping(Path(mapping))] if mapping else []), *BUILT_IN, *added]
        titles = [title for format in self._formats for title in format.titles]
        self.hints = FormatHints(
            lambda header: self.format_of(header) is not table.FORMAT, self._names_of, titles
        )

    def format_of(self, header: Header) -> Format:
        return next((format for format in self._formats if format.recognises(header)), table.FORMAT)

    def _names_of(self, row: Sequence[str]) -> Sequence[str] | None:
        return next((names for f in self._formats if f.unnamed and (names := f.unnamed(row))), None)


def _plug_in(name: str) -> Format | None:
    """Load a plug-in's format. A broken one gives a warning, so that other formats can still be read."""
    try:
        return FORMATS[name]
    except FedidsError as error:
        _warn_once(str(error))
        return None


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
