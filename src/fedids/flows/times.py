"""Times as tools and spreadsheets write them, in UTC."""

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
    r"(?:[t, ]+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+)?))?\s*(?P<half>[ap]m)?"
    r"\s*(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)


def check_timezone(name: str) -> None:
    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(name)
    except pl.exceptions.PolarsError:
        raise FedidsError(f"{name!r} is not a time zone. Use a name such as UTC or Europe/Prague.") from None


def check_not_day_numbers(columns: Iterable[pl.Series]) -> None:
    """A spreadsheet's date that lost its cell format would be read as some hours into 1970."""
    for column in columns:
        written = column.drop_nulls().cast(pl.String).str.strip_chars()
        numbers = written.str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
        if 2 * len(numbers) > len(written) and numbers.is_between(*_DAY_NUMBERS).all():
            raise FedidsError(
                f"the time {numbers[0]} looks like a spreadsheet's day number. "
                "Give that column the format yyyy-mm-dd hh:mm:ss, and save it again."
            )


def parse_times(values: pl.Series, day_first: bool | None, timezone: str) -> pl.Series:
    """Epoch numbers, or dates with an optional time and zone. Anything else, such as a bare time, is null."""
    frame, cell = values.to_frame("cell"), pl.col("cell")
    if isinstance(values.dtype, pl.Datetime | pl.Date):
        zoned = getattr(values.dtype, "time_zone", None)
        moment = cell.dt.convert_time_zone("UTC") if zoned else _localise(cell.cast(pl.Datetime), timezone)
        return frame.select(moment.cast(_UTC)).to_series()
    if not values.dtype.is_numeric():
        frame = frame.cast(pl.String)
    times = _from_epoch(frame.to_series())
    for spelling in ("%Y-%m-%dT%H:%M:%S%.f%#z", None):
        if times.null_count() == values.null_count() or values.dtype.is_numeric():
            break
        rest = frame.select(pl.when(times.is_null()).then(cell.str.strip_chars()))
        if spelling:
            found = rest.select(cell.str.to_datetime(spelling, time_unit="us", strict=False, cache=False))
        else:
            found = _from_parts(rest.to_series(), day_first, timezone)
        times = times.fill_null(found.to_series().cast(_UTC))
    return times


def find_day_first(values: pl.Series) -> bool | None:
    """The order of day and month, if one of these dates shows it."""
    parts = values.cast(pl.String).str.strip_chars().str.extract_groups(_YEAR_LAST).struct.unnest()
    day_first, month_first = ((part.cast(pl.Int32, strict=False) > 12).any() for part in parts)
    return day_first if day_first != month_first else None


def from_epoch_units(value: pl.Expr, per_second: float | pl.Expr) -> pl.Expr:
    micro = (value * (1e6 / per_second)).round()
    return pl.when(micro.is_between(0, _YEAR_3000 * 1e6)).then(micro).cast(pl.Int64).cast(_UTC)


def _from_epoch(values: pl.Series) -> pl.Series:
    """Seconds, or milli-, micro- or nanoseconds where the larger unit would lie beyond the year 3000."""
    numbers, value = values.cast(pl.Float64, strict=False).to_frame(), pl.first()
    per_second = pl.when(value < 1e11).then(1.0).when(value < 1e14).then(1e3).when(value < 1e17).then(1e6)
    return numbers.select(from_epoch_units(value, per_second.otherwise(1e9))).to_series()


def _localise(naive: pl.Expr, timezone: str) -> pl.Expr:
    zoned = naive.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null")
    return zoned.dt.convert_time_zone("UTC")


def _from_parts(written: pl.Series, day_first: bool | None, timezone: str) -> pl.DataFrame:
    parts = written.str.to_lowercase().str.extract_groups(_WRITTEN).struct.unnest()
    if day_first is None:
        day_first = _require_order(written)
    first, second, third = pl.col("first"), pl.col("second"), pl.col("third")
    year_first = first.str.contains(r"^\d{4}$")
    month_first = first.str.contains("[a-z]") | (
        ~year_first & ~second.str.contains("[a-z]") & (not day_first)
    )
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

    afternoon = pl.col("half") == "pm"
    hour = pl.coalesce(value("hour") % 12 + 12 * afternoon.cast(pl.Int32), value("hour"))
    seconds = pl.when((hour < 24) & (value("minute") < 60) & (value("seconds") < 61)).then(
        hour * 3600 + value("minute") * 60 + value("seconds")
    )
    east = (value("zone_hours") * 60 + value("zone_minutes")) * pl.when(pl.col("sign") == "-").then(
        -1
    ).otherwise(1)
    naive = date.cast(pl.Datetime("us")) + pl.duration(microseconds=(seconds * 1e6).round().cast(pl.Int64))
    zoned = (naive - pl.duration(minutes=east.cast(pl.Int64))).dt.replace_time_zone("UTC")
    in_comma_seconds = _from_epoch(written.str.replace(",", "."))
    return parts.select(
        pl.when(pl.col("utc").is_null() & pl.col("sign").is_null())
        .then(_localise(naive, timezone))
        .otherwise(zoned)
        .fill_null(in_comma_seconds)
    )


def _require_order(written: pl.Series) -> bool:
    found = find_day_first(written)
    if found is not None:
        return found
    parts = written.str.extract_groups(_YEAR_LAST).struct.unnest().cast(pl.Int32, strict=False)
    unclear = written.filter(parts[:, 0] != parts[:, 1])
    if len(unclear):
        raise FedidsError(
            f"the date {unclear[0]!r} may have its day or its month first. "
            "Write dates as 2024-02-01, or pass --day-first or --month-first."
        )
    return True
