"""Parses times in the forms that tools and spreadsheets write, and converts them to UTC."""

from collections.abc import Iterable

import polars as pl

from fedids.core.errors import FedidsError

_UTC = pl.Datetime("us", "UTC")
_YEAR_3000 = 32_503_680_000
_DAY_NUMBERS = (32_874, 54_789)  # 1990 to 2050, as a spreadsheet counts days
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR_LAST = r"^(\d{1,2})[-/.](\d{1,2})[-/.](?:\d{4}|\d{2})\b"
_WRITTEN = (
    r"^(?:[a-z]{3,9},? )??(?P<first>\d{1,4}|[a-z]{3,9})[-/. ]+"
    r"(?P<second>\d{1,2}|[a-z]{3,9})[-/., ]+(?P<third>\d{1,4})"
    r"(?:(?:[t,:@_ -]+|,? at )(?P<hour>\d{1,2})[:.](?P<minute>\d\d)(?:[:.](?P<seconds>\d\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?P<zone>[a-z]{1,5})?\s*"
    r"(?:(?P<sign>[-+])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?(?: [a-z]{3,5})?)?)?$"
)
# These replacements bring other forms to the one that _WRITTEN matches.
_REPLACEMENTS = {
    r"^\[|\s*\[.*\]$|\s*\(.*\)$|\]$": "",
    r"\s+": " ",
    r"(\d)(?:st|nd|rd|th)\b": "$1",
    r"^(?:[a-z]{3} )?([a-z]{3} \d\d?) (\d\d:\S+(?: [a-z+-]\w+)?) (\d{4})$": "$1 $3 $2",
    r"^(\d{4})(\d\d)(\d\d)(?:\.0)?$": "$1-$2-$3",
    r"^(\d{4})(\d\d)(\d\d)[t _-]?(\d\d):?(\d\d)(?:\.0)?$": "$1-$2-$3 $4:$5",
    r"^(\d{4})(\d\d)(\d\d)[t _-]?(\d\d):?(\d\d):?(\d\d)\.?(\d*)": "$1-$2-$3 $4:$5:$6.${7}0",
}
# The keys are hours east of UTC. Names that several zones share, such as CST and IST, need --timezone.
_ZONES_BY_HOURS = {
    -10: "hst",
    -8: "pst",
    -7: "mst pdt",
    -6: "mdt",
    -5: "est cdt",
    -4: "edt",
    -3: "brt",
    0: "z ut utc gmt wet",
    1: "cet west mez",
    2: "cest eet mesz sast",
    3: "eest msk",
    7: "wib",
    8: "hkt sgt awst",
    9: "jst kst",
    9.5: "acst",
    10: "aest",
    11: "aedt",
    12: "nzst",
    13: "nzdt",
}
_ZONES = {name: 60.0 * hours for hours, names in _ZONES_BY_HOURS.items() for name in names.split()}
_SECONDS_OF_1990 = 631_152_000


def check_timezone(name: str) -> None:
    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(name)
    except pl.exceptions.PolarsError:
        raise FedidsError(f"{name!r} is not a time zone. Use a name such as UTC or Europe/Prague.") from None


def check_not_day_numbers(columns: Iterable[pl.Series]) -> None:
    """Raise if a column holds a spreadsheet's day numbers, which would be read as hours into 1970."""
    for column in columns:
        written = column.drop_nulls().cast(pl.String).str.strip_chars()
        numbers = written.str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
        if 2 * len(numbers) > len(written) and numbers.is_between(*_DAY_NUMBERS).all():
            raise FedidsError(
                f"the time {numbers[0]} looks like a spreadsheet's day number. "
                "Give that column the format yyyy-mm-dd hh:mm:ss, and save it again."
            )


def parse_times(values: pl.Series, day_first: bool | None, timezone: str) -> pl.Series:
    """Parse epoch numbers, and dates with an optional time and zone.

    Anything else, such as a time without a date, becomes null. So does a date whose day and month could be
    swapped, unless `day_first` gives their order.
    """
    frame, cell = values.to_frame("cell"), pl.col("cell")
    if isinstance(values.dtype, pl.Datetime | pl.Date):
        zoned = getattr(values.dtype, "time_zone", None)
        moment = cell.dt.convert_time_zone("UTC") if zoned else _localise(cell.cast(pl.Datetime), timezone)
        return frame.select(moment.cast(_UTC)).to_series()
    if not values.dtype.is_numeric():
        frame = frame.cast(pl.String)
    times = _from_epoch(frame.to_series())
    for pattern in ("%Y-%m-%dT%H:%M:%S%.f%#z", None):
        if times.null_count() == values.null_count():
            break
        rest = frame.select(pl.when(times.is_null()).then(cell.cast(pl.String).str.strip_chars()))
        if pattern:
            found = rest.select(cell.str.to_datetime(pattern, time_unit="us", strict=False, cache=False))
        else:
            found = _from_parts(rest.to_series(), day_first, timezone)
        times = times.fill_null(found.to_series().cast(_UTC))
    return times


def may_end_in_year(values: pl.Series) -> bool:
    """Test quickly for dates such as 01/02/2024. That spares most logs the search for their order."""
    return values.dtype == pl.String and values.count() > 0 and values.str.contains(r"^\s*\d\d?[-/.]").any()


def find_day_first(values: pl.Series) -> bool | None:
    """Return whether the day comes before the month, or None if these dates do not show it."""
    if values.is_empty():
        return None
    day_first, month_first = ((part > 12).any() for part in _day_and_month(values))
    return day_first if day_first != month_first else None


def from_epoch_units(value: pl.Expr, per_second: float | pl.Expr) -> pl.Expr:
    micro = (value * (1e6 / per_second)).round()
    return pl.when(micro.is_between(0, _YEAR_3000 * 1e6)).then(micro).cast(pl.Int64).cast(_UTC)


def is_ambiguous(values: pl.Series) -> pl.Series:
    """Return which of these dates could have either their day or their month first."""
    first, second = _day_and_month(values)
    return ((first != second) & (first <= 12) & (second <= 12)).fill_null(False)


def ambiguous_date(which: str) -> FedidsError:
    return FedidsError(
        f"{which} may have its day or its month first. "
        "Write dates as 2024-02-01, or pass --day-first or --month-first."
    )


def _day_and_month(values: pl.Series) -> list[pl.Series]:
    """Return the first two numbers of each date that ends in its year, in the order in which they stand."""
    parts = values.cast(pl.String).str.strip_chars().str.extract_groups(_YEAR_LAST).struct.unnest()
    return [part.cast(pl.Int32, strict=False) for part in parts]


def _from_epoch(values: pl.Series) -> pl.Series:
    """Parse Unix times. Digits that spell a date, such as 20240201, are left as null.

    The unit is taken to be milli-, micro- or nanoseconds where that gives a time after 1990, and otherwise
    seconds.
    """
    numbers, value = values.cast(pl.Float64, strict=False), pl.first()
    if numbers.is_between(1e8, 1e10).all() or numbers.is_between(0, 1e7).all():
        return numbers.to_frame().select(from_epoch_units(value, 1.0)).to_series()
    per_second = pl.lit(1.0)
    for unit in (1e3, 1e6, 1e9):
        per_second = pl.when(value >= _SECONDS_OF_1990 * unit).then(unit).otherwise(per_second)
    seconds = pl.when(value < 1e19).then(value / per_second)
    whole = value == value.floor()
    spells_date = pl.any_horizontal(
        value.is_between(1990 * 10.0**digits, 2100 * 10.0**digits) & (whole | (digits == 10))
        for digits in (4, 8, 10, 13)
    )
    # A time beyond the year 3000 becomes that year and not null, so that its record is rejected as damaged.
    late = from_epoch_units(pl.when(seconds > _YEAR_3000).then(_YEAR_3000), 1.0)
    moment = pl.when(~spells_date).then(pl.coalesce(from_epoch_units(value, per_second), late))
    return numbers.to_frame().select(moment).to_series()


def _localise(naive: pl.Expr, timezone: str) -> pl.Expr:
    zoned = naive.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null")
    return zoned.dt.convert_time_zone("UTC")


def _from_parts(written: pl.Series, day_first: bool | None, timezone: str) -> pl.DataFrame:
    """Parse times that are neither Unix times nor ISO 8601, by cutting them into the parts of `_WRITTEN`."""
    if day_first is None:
        written = written.set(is_ambiguous(written), None)
    text = written.str.to_lowercase()
    groups = text.str.extract_groups(_WRITTEN)
    if groups.struct.field("first").null_count() > text.null_count():
        for pattern, replacement in _REPLACEMENTS.items():
            text = text.str.replace_all(pattern, replacement)
        groups = text.str.extract_groups(_WRITTEN)
    parts = groups.struct.unnest()
    first, second, third = pl.col("first"), pl.col("second"), pl.col("third")
    day_leads = first.cast(pl.Int32, strict=False) > 12 if day_first is None else pl.lit(day_first)
    year_first = first.str.contains(r"^\d{4}$")
    month_first = first.str.contains("[a-z]") | (~year_first & ~second.str.contains("[a-z]") & ~day_leads)
    year = pl.when(year_first).then(first).otherwise(third).cast(pl.Int32, strict=False)
    month = pl.when(month_first).then(first).otherwise(second).str.head(3)
    day = pl.when(year_first).then(third).when(month_first).then(second).otherwise(first)
    date = pl.concat_str(
        pl.when(year < 70).then(year + 2000).when(year < 100).then(year + 1900).otherwise(year),
        month.replace(_MONTHS, [str(number) for number in range(1, 13)]),
        day,
        separator="-",
    ).str.to_date("%Y-%m-%d", strict=False)

    def value(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

    afternoon = pl.col("half") == "p"
    hour = pl.coalesce(value("hour") % 12 + 12 * afternoon.cast(pl.Int32), value("hour"))
    seconds = pl.when((hour < 24) & (value("minute") < 60) & (value("seconds") < 61)).then(
        hour * 3600 + value("minute") * 60 + value("seconds")
    )
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    east = (value("zone_hours") * 60 + value("zone_minutes")) * sign
    named = pl.col("zone").replace_strict(_ZONES, default=None, return_dtype=pl.Float64)
    east = pl.when(pl.col("sign").is_null()).then(named).otherwise(east)
    naive = date.cast(pl.Datetime("us")) + pl.duration(microseconds=(seconds * 1e6).round().cast(pl.Int64))
    zoned = (naive - pl.duration(minutes=east.cast(pl.Int64))).dt.replace_time_zone("UTC")
    in_comma_seconds = _from_epoch(written.str.replace(",", "."))
    local = pl.when(pl.col("zone").is_null() | (timezone != "UTC")).then(_localise(naive, timezone))
    return parts.select(pl.coalesce(zoned, local, in_comma_seconds))
