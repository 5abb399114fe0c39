"""Parses numbers in the forms that tools and spreadsheets write."""

import polars as pl

from fedids.core.errors import FedidsError

_COMMA_GROUPS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_POINT_GROUPS = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"
_STRAY_CELLS = 5
_TRUTH = {"true": 1.0, "false": 0.0}


# nfdump shortens large counts to 1.2 M, and it and pandas write durations as a clock does.
_SCALED = r"^\s*(\d+\.\d) ?([MGT])\s*$"
_SCALES = {"M": 1e6, "G": 1e9, "T": 1e12}
_CLOCK = r"^\s*(?:(\d+) ?d(?:ays?)?,? +)?(\d+):(\d\d):(\d\d(?:\.\d+)?)\s*$"


def parse_numbers(cells: pl.DataFrame, decimal_comma: bool) -> list[pl.Series]:
    """Return every column as Float64, with null for a cell that is not a number."""
    plain = cells.select(pl.all().cast(pl.Float64, strict=False))
    return [
        _parse_formatted(written, decimal_comma)
        if written.dtype == pl.String and (decimal_comma or parsed.null_count() > written.null_count())
        else parsed
        for written, parsed in zip(cells, plain, strict=True)
    ]


def _parse_formatted(written: pl.Series, decimal_comma: bool) -> pl.Series:
    cell = pl.first()
    groups, mark = (_POINT_GROUPS, ".") if decimal_comma else (_COMMA_GROUPS, ",")
    ungrouped = pl.when(cell.str.contains(groups)).then(cell.str.replace_all(mark, "", literal=True))
    parsed = (
        written.str.normalize("NFKC")
        .str.replace_all(r"[\s'’]", "")  # noqa: RUF001
        .str.replace("\u2212", "-", literal=True)
        .str.to_lowercase()
        .to_frame()
        .select(
            pl.coalesce(
                ungrouped.otherwise(cell).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False),
                cell.str.extract(r"^0x([0-9a-f]+)$").str.to_integer(base=16, strict=False),
                cell.replace_strict(_TRUTH, default=None, return_dtype=pl.Float64),
            ).alias(written.name)
        )
        .to_series()
    )
    return parsed if parsed.null_count() == written.null_count() else parsed.fill_null(_with_units(written))


def _with_units(written: pl.Series) -> pl.Series:
    scaled, clock = (pl.first().str.extract_groups(pattern).struct for pattern in (_SCALED, _CLOCK))
    days, hours, minutes, seconds = (clock[part].cast(pl.Float64, strict=False) for part in range(4))
    scale = scaled[1].replace_strict(_SCALES, default=None, return_dtype=pl.Float64)
    count = (scaled[0].cast(pl.Float64, strict=False) * scale).round()
    span = ((days.fill_null(0) * 24 + hours) * 60 + minutes) * 60 + seconds
    return written.to_frame().select(pl.coalesce(count, span)).to_series()


def has_thousands_points(counts: pl.Series) -> bool:
    """Return whether a column of whole numbers writes 1800 as 1.800."""
    if counts.dtype != pl.String or counts.is_empty():
        return False
    dotted = counts.filter(counts.str.contains(".", literal=True)).str.strip_chars()
    return dotted.str.contains(_POINT_GROUPS).all() and not dotted.str.contains(r"^\d+\.000$").all()


def has_decimal_commas(sample: pl.DataFrame, separator: str) -> bool:
    """Return whether these cells write one and a half as 1,5. Raise if they leave that in doubt."""
    if sample.is_empty():
        return False
    cells = pl.concat(
        [pl.Series(dtype=pl.String), *(values for values in sample if values.dtype == pl.String)]
    )
    if not cells.str.contains(",", literal=True).any():
        return False
    cells = cells.str.strip_chars()
    commas = cells.filter(cells.str.contains(r"^[-+]?[\d.\s]*\d,\d+([eE][-+]?\d+)?$"))
    if commas.is_empty():
        return False
    points = cells.filter(cells.str.contains(r"^[-+]?[\d,\s]*\d\.\d+([eE][-+]?\d+)?$"))
    clear_commas = commas.filter(~commas.str.contains(_COMMA_GROUPS))
    clear_points = points.filter(~points.str.contains(_POINT_GROUPS))
    if min(len(clear_commas), len(clear_points)) > _STRAY_CELLS:
        raise FedidsError(
            f"it has both decimal commas ({clear_commas[0]!r}) and decimal points ({clear_points[0]!r}). A "
            "spreadsheet may have changed its numbers. Use the original file, or one decimal mark throughout."
        )
    if len(clear_commas) or len(clear_points):
        return len(clear_commas) > len(clear_points)
    if separator != ",":
        raise FedidsError(
            f"the comma in {commas[0]!r} may mark decimals or thousands. "
            "Save the table with decimal points and no thousands separators."
        )
    return False
