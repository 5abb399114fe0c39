"""Finding the addresses and names in a feed of lines: a plain list, a hosts file or a CSV table."""

import re
from dataclasses import dataclass
from typing import Self

import polars as pl

_ADDRESS_COLUMN = (
    r"(?i)^(dst|dest|destination|c2|remote)?[-_ ]?"
    r"(ip|ipv4|ipv6|(ip[-_ ]?)?addr(ess)?|network|cidr|indicator|ioc|(ioc[-_ ])?value)$"
)
_NAME_COLUMN = (
    r"(?i)^(dst|dest|destination|c2|remote)?[-_ ]?"
    r"((domain|host)([-_ ]?name)?|fqdn|indicator|ioc|(ioc[-_ ])?value)$"
)
_TYPE_COLUMN, _URL_COLUMN, _TO_IDS_COLUMN = r"(?i)^((ioc|indicator)[-_ ]?)?type$", r"(?i)^url$", r"^to_ids$"
# A hosts file sends each of a line's names to an address that leads nowhere.
_HOSTS_LINE = r"^(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+"


def entries_in(text: str) -> pl.Series:
    """A line's entries are in the columns that a header names, or else are its first address and its name."""
    lines = pl.Series("line", text.splitlines(), pl.String).str.strip_chars()
    line = pl.col("line")
    rows = lines.to_frame().remove(line.str.contains(r"^([#;]|//|$)"))
    # Reports write 192.0.2[.]1, so that nobody follows it by mistake.
    cells = line.str.replace_many(["[.]", "[:]"], [".", ":"]).str.replace(r"\s[#;].*", "")
    rows, header = rows.select(line=cells), _Header.of(lines.head(50).to_list())
    if (to_ids := header.cell(_TO_IDS_COLUMN)) is not None:
        rows = rows.remove(to_ids.str.contains(r"(?i)^\W*(0|false)\W*$"))
    in_hosts_file = line.str.contains(_HOSTS_LINE)
    hosts = rows.filter(in_hosts_file).select(entry=line.str.replace(_HOSTS_LINE, "").str.extract_all(r"\S+"))
    hosts = hosts.explode("entry").remove(pl.col("entry").str.contains(r"^localhost\d?\.|^[\d.]+$|:"))
    rows = rows.remove(in_hosts_file)
    entries = pl.concat([rows.select(entry=_address(header)), rows.select(entry=_name(header)), hosts])
    return entries.drop_nulls().to_series()


@dataclass(frozen=True)
class _Header:
    """The names of a table's columns. A plain list has none."""

    separator: str = ","
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, lines: list[str]) -> Self:
        for line in lines:
            for separator in ",;\t":
                names = tuple(cell.strip("#\"' ") for cell in line.split(separator))
                # In a row that has an entry, a word such as "ip" or "domain" gives that entry's type.
                columns = [_ADDRESS_COLUMN] if "." in line else [_ADDRESS_COLUMN, _NAME_COLUMN]
                is_header = len(names) > 1 and not re.search(r"\d\]?\.\[?\d|::", line)
                if is_header and any(re.match(column, one) for column in columns for one in names):
                    return cls(separator, names)
        return cls()

    def cell(self, column: str) -> pl.Expr | None:
        """Take from each line the first column whose name matches the pattern, if there is one."""
        at = next((at for at, name in enumerate(self.names) if re.match(column, name)), None)
        if at is None:
            return None
        other = f"[^{self.separator}]"
        return pl.col("line").str.extract(rf'^(?:(?:"[^"]*"|{other})*[{self.separator}]){{{at}}}({other}*)')


def _name(header: _Header) -> pl.Expr:
    """A URL lists no name, since its host may serve many others' pages."""
    cell = header.cell(_NAME_COLUMN) if header.names else pl.col("line")
    if cell is None or header.cell(_URL_COLUMN) is not None:
        return pl.lit(None, pl.String)
    name = cell.str.extract(r"""^[\s"']*([^\s,;|"':/]+)(?::\d+)?(?:$|["']|\s*[,;|\t]|\s+[\d.]+$)""")
    # A table with many types of indicator has file names too, which look like domains.
    kind = header.cell(_TYPE_COLUMN) if header.cell(r"(?i)^(domain|host|fqdn)") is None else None
    wanted = pl.lit(True) if kind is None else kind.str.contains(r"(?i)domain|host|fqdn")
    return pl.when(wanted & name.str.contains(r"[^\d.]")).then(name)


def _address(header: _Header) -> pl.Expr:
    cell = header.cell(_ADDRESS_COLUMN)
    cells = pl.col("line") if cell is None else cell
    four = r"(?:\d{1,3}\.){3}\d{1,3}"
    # A time of day has colons too, but neither a pair of them nor seven.
    six = r"(?:[0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}|[0-9A-Fa-f:]*::[0-9A-Fa-f:.]*"
    return cells.str.extract(rf"""(?:^|[\s,;|"'\[])((?:{six}|{four})(?:/\d+)?)(?:$|[\s,;|"'\]:])""")
