"""Reads any table of no known format.

Its columns are features, unless they identify a row or repeat its label.
"""

import json
import re
from collections.abc import Iterable

import polars as pl

from fedids.core.text import listed
from fedids.flows.format import Columns, Format
from fedids.flows.labels.tidying import most_specific
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header, NotFlowsError, key_of
from fedids.flows.values.cells import NO_VALUE, label, number, text, trimmed
from fedids.flows.values.numbers import parse_numbers

NAME = "table"

_DETAILS = (
    "attack_cat",
    "attack_type",
    "attack_category",
    "attack_name",
    "family",
    "detailed_label",
    "attack",
)
_SECOND_LABEL = (
    r"(^|_)(labels?|attack|attacks|malicious|difficulty|verdict)(_|$)|label$"
    r"|^(class|target|y|type|family|(sub_?)?category|dataset|anomaly|is_anomaly|outcome|ground_truth|split|fold)$"
    r"|^(note|comment|remark)s?$"
)
_IDENTITY = (
    r"(^|_)(id|uid|uuid|guid|index|idx)$|^id_|^(row|rownum|row_number|no|nr|seq|pkseqid|flowid|unnamed(_\d+)?)$"
    r"|(^|_)(ip|ipv4|ipv6|addr|address|mac|oui|host|hostname)$|^(src|dst|s|d|source|dest)(ip|addr|mac)$|^ip_(src|dst)"
    r"|^(ts|when|time|date|datetime|[sl]time|start|end)$|timestamp|(^|_)(date|epoch|(first|last)_seen)(_|$)"
    r"|^(flow_|frame_|event_)?(start|end|first|last)_?time$|^(frame|event)_time$|_at$"
    r"|(^|_)(src|source|orig|client|cli|local|s)_?(transport_?)?(port|pt|p)(_?(no|num|number))?$|^port_(src|source)$"
    r"|^[sel]_?time(_|$)|(first|last)_?switched|(first|last)seen|^time_?(flow|received|generated|logged)|^stamp_"
    r"|^flow_?(start|end)|(^|_)(start|end|begin|stop|receive|generate)_?(time|ts|sec|ms|ns|us)(_|$)"
)
_NEVER_INPUT = re.compile(f"{_SECOND_LABEL}|{_IDENTITY}")
_IDENTIFYING_VALUE = (
    r"^\d{1,3}(\.\d{1,3}){3}\b|^[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}(\.\d+)?$"
    r"|^\d{4}[-/.]\d\d?[-/.]\d|^\d\d?[-/.]\d\d?[-/.]\d{4}|^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-"
    r"|\d[ T]\d\d?:\d\d|^\d\d?[- ][A-Za-z]{3,9}[- ]\d\d|^[A-Za-z]{3,9} \d\d?, \d{4}"
)
_ADDRESS = r"^\s*(\d{1,3}(\.\d{1,3}){3}\b|[0-9a-fA-F]{4}:[0-9a-fA-F:]*:)"
_ENOUGH_ROWS = 100


def features(header: Header, options: ReadOptions, keys: Iterable[str]) -> Columns:
    columns = {}
    for key in keys:
        name = f"{NAME}.{key}"
        words = key_of(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header.written[key]))
        if _NEVER_INPUT.search(words) or _NEVER_INPUT.search(key):
            continue
        if name in options.categorical or not _identifies(header.sample[key]):
            columns[name] = text(key) if is_category(name, header.sample[key], options) else number(key)
    return columns


def is_category(name: str, sample: pl.Series, options: ReadOptions) -> bool:
    return options.categorical[name] if name in options.categorical else _is_text(sample)


def _plain_numbers(sample: pl.Series) -> pl.Series | None:
    """Return the sample as numbers if it holds nothing else, which is a quick answer for most columns."""
    numbers = sample.cast(pl.Float64, strict=False)
    return numbers if numbers.null_count() == sample.null_count() else None


def _is_text(sample: pl.Series) -> bool:
    """Return whether a column holds text. A few stray words do not make a column of numbers a category."""
    if _plain_numbers(sample) is not None:
        return False
    cells = trimmed(sample).drop_nulls()
    cells = cells.filter(~cells.str.to_lowercase().is_in(NO_VALUE))
    words = min(parse_numbers(cells.to_frame(), comma)[0].null_count() for comma in (False, True))
    return words > max(len(cells) / 10, 0 if len(cells) < 3 else 1)


def _identifies(sample: pl.Series) -> bool:
    """Return whether the values are addresses, times, row numbers or ids, whatever the column is called."""
    if sample.dtype.is_temporal():
        return True
    all_differ = len(sample) >= _ENOUGH_ROWS and sample.n_unique() == len(sample)
    if (numbers := _plain_numbers(sample)) is not None:
        return _are_epochs(numbers) or (all_differ and (numbers.diff() == 1).sum() == len(numbers) - 1)
    cells = trimmed(sample).drop_nulls()
    return 2 * cells.str.contains(_IDENTIFYING_VALUE).sum() > len(cells) or (all_differ and _is_text(cells))


def _are_epochs(numbers: pl.Series) -> bool:
    """Return whether the numbers are Unix times, in any unit, between 2001 and 2040 and within a
    few years.
    """
    known = numbers.filter(numbers != 0)
    low, high = known.min(), known.max()
    if not (isinstance(low, float) and isinstance(high, float)) or 2 * len(known) <= len(numbers):
        return False
    return high < 1.1 * low and any(1e9 < low / unit < 2.2e9 for unit in (1, 1e3, 1e6, 1e9))


def mapping_advice(header: Header) -> str | None:
    """Explain how to write a mapping, if the table has two columns of addresses and so is probably a flow
    log.
    """
    columns = (header.sample[key].head(_ENOUGH_ROWS).cast(pl.String).drop_nulls() for key in header.written)
    ends = [cells.name for cells in columns if 2 * cells.str.contains(_ADDRESS).sum() > len(cells)]
    if len(ends) < 2:
        return None
    names = [name for name in header.written.values() if name]
    src, dst = (json.dumps(header.written[key], ensure_ascii=False) for key in ends[:2])
    return (
        f"this looks like a flow log, but fedids does not know its columns: {listed(names, 40)}. "
        f"To map them, write a TOML file with lines such as src_ip = {src} and dst_ip = {dst}, and likewise "
        "start, duration, src_port, dst_port, protocol, src_packets, dst_packets, src_bytes and dst_bytes. "
        "Pass it as --mapping FILE (see docs/formats.md)."
    )


def labelled(header: Header) -> Columns:
    detail = header.first(*_DETAILS, "type", "category")
    return {"label": most_specific(label("label"), label(detail))} if header.has(detail) else {}


def _columns(header: Header, options: ReadOptions) -> Columns:
    chosen = key_of(options.label_column or "")
    columns = features(header, options, (key for key in header.written if key != chosen))
    if not columns:
        why = "this is no known flow format, and none of its columns can be a feature."
        raise NotFlowsError(mapping_advice(header) or why)
    return columns | labelled(header)


FORMAT = Format(NAME, lambda header: True, _columns, warning=mapping_advice)
