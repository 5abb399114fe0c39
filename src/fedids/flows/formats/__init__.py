"""The table of formats. The first that recognises a header reads it."""

from fedids.flows.format import Format, Header
from fedids.flows.formats import (
    argus,
    cicflowmeter,
    common,
    goflow2,
    netflow_v2,
    nfdump,
    nfstream,
    nsl_kdd,
    suricata,
    table,
    unsw_nb15,
    zeek,
)

_TOOLS = (
    zeek.FORMAT,
    zeek.NAMES_FORMAT,
    suricata.FORMAT,
    argus.FORMAT,
    nfdump.FORMAT,
    goflow2.FORMAT,
    nfstream.FORMAT,
    cicflowmeter.PYTHON,
    cicflowmeter.JAVA,
    netflow_v2.FORMAT,
    unsw_nb15.FORMAT,
    nsl_kdd.FORMAT,
)
FORMATS = (common.reading_columns_of(_TOOLS), *_TOOLS)


def format_of(header: Header) -> Format:
    return next((format for format in FORMATS if format.recognises(header)), table.FORMAT)
