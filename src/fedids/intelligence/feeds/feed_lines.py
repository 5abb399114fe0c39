"""Finds the addresses and names in a feed of lines: a plain list, a hosts file or a CSV table."""

import re
from dataclasses import dataclass
from typing import Self

import polars as pl

ADDRESS_COLUMN = (
    r"(?i)^(dst|dest|destination|c2|remote)?[-_ ]?"
    r"(ip|ipv4|ipv6|(ip[-_ ]?)?addr(ess)?|network|cidr|indicator|ioc|(ioc[-_ ])?value)$"
)
NAME_COLUMN = (
    r"(?i)^(dst|dest|destination|c2|remote)?[-_ ]?"
    r"((domain|host)([-_ ]?name)?|fqdn|indicator|ioc|(ioc[-_ ])?value)$"
)
TYPE_COLUMN, URL_COLUMN, _TO_IDS_COLUMN = r"(?i)^((ioc|indicator)[-_ ]?)?type$", r"(?i)^url$", r"^to_ids$"
# A hosts file sends each of a line's names to an address that leads nowhere.
_HOSTS_LINE = r"^(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+"
_PAGE = re.compile(r"(?i)\s*(<[!?a-z]|HTTP/\d)")
_COMPLAINT = re.compile(
    r"(?im)^(?=[^#;\n]*?[a-z]{2}:? [a-z]{2})[^#;\n]*?\b(error|denied|forbidden|unauthori[sz]ed|limit(ed)?"
    r"|too many|exceeded|blocked|banned|not (found|allowed)|unavailable|try again|invalid|expired|failed"
    r"|refused|unreachable|timed? ?out|not \w+ed)\b"
)
_COMPLAINT_IN_COMMENT = re.compile(
    r"(?i)\b(error|exceeded|too many|try again|unauthori[sz]ed|access denied)\b"
)
# A feed's line begins with its address, or has it in a cell or a firewall's rule. A sentence in any language
# has words before it, or on both sides.
_WORD = r"[^\W\d_]{2}[^\s#;,|]* +"
_ADDRESS = r"[(\[]?(?:\d+\.\d+\.\d+\.\d|(?:[\da-f]{1,4}:){1,2}:|(?:[\da-f]{1,4}:){3})"
_SENTENCE = re.compile(
    r"(?im)^(?! *(?:deny|drop|block|add|route|ip6?tables) |//)[^#;\n]*?"
    rf"(?:{_WORD}{_WORD}{_ADDRESS}|{_WORD}{_ADDRESS}[^\s,|]* +{_WORD}|{_ADDRESS}\S* (?:is|has|was) )"
)
# A sentence names the client or the server, and seldom more. A message has few sentences.
_MOST_ENTRIES_OF_SENTENCE, _MOST_SENTENCES = 2, 4


def entries_in(text: str) -> pl.DataFrame:
    """Return each `entry` with its line's number as `item`. A line without one gives a null entry.

    A line's entries are in the columns that a header names, or else are its first address and its name.
    """
    lines = pl.Series("line", text.splitlines(), pl.String).str.strip_chars()
    line, header = pl.col("line"), _Header.of(lines.head(50).to_list())
    rows = lines.to_frame().with_row_index("item").slice(header.lines)
    rows = rows.remove(line.str.contains(r"^([#;]|//|$)"))
    if (to_ids := header.cell(_TO_IDS_COLUMN)) is not None:
        rows = rows.remove(to_ids.str.contains(r"(?i)^\W*(0|false)\W*$"))
    # Reports write 192.0.2[.]1, so that nobody follows it by mistake.
    rows = rows.with_columns(line.str.replace_many(["[.]", "[:]"], [".", ":"]).str.replace(r"\s[#;].*", ""))
    in_hosts_file = line.str.contains(_HOSTS_LINE)
    names = line.str.replace(_HOSTS_LINE, "").str.extract_all(r"\S+")
    hosts = rows.filter(in_hosts_file).select("item", entry=names)
    hosts = hosts.explode("entry").remove(pl.col("entry").str.contains(r"^localhost\d?\.|^[\d.]+$|:"))
    rows = rows.remove(in_hosts_file)
    found = [rows.select("item", entry=_address(header)), rows.select("item", entry=_name(header))]
    return pl.concat([*found, hosts])


def is_message(text: str, entries: pl.Series) -> bool:
    """Return whether the text is a web page, or an error message that happens to hold an address or
    a name.
    """
    if _PAGE.match(text):
        return True
    start = text[:4096]
    if _Header.of(lines := start.splitlines()).names:
        return False
    if entries.is_empty():
        return len(lines) <= _MOST_SENTENCES and bool(_COMPLAINT_IN_COMMENT.search(start))
    sentences = min(len(_SENTENCE.findall(start)), _MOST_SENTENCES)
    if not sentences and _COMPLAINT.search(start):
        sentences = 1
    return (
        0 < entries.filter(entries.str.contains("[.:]")).n_unique() <= _MOST_ENTRIES_OF_SENTENCE * sentences
    )


@dataclass(frozen=True)
class _Header:
    """The names of a table's columns. A plain list has none."""

    separator: str = ","
    names: tuple[str, ...] = ()
    lines: int = 0
    """The number of lines up to the first row."""

    @classmethod
    def of(cls, lines: list[str]) -> Self:
        for number, line in enumerate(lines, 1):
            for separator in ",;\t":
                names = tuple(cell.strip("#\"' ") for cell in line.split(separator))
                # In a row that has an entry, a word such as "ip" or "domain" gives that entry's type.
                columns = [ADDRESS_COLUMN] if "." in line else [ADDRESS_COLUMN, NAME_COLUMN]
                is_header = len(names) > 1 and not re.search(r"\d\]?\.\[?\d|::", line)
                if is_header and any(re.match(column, one) for column in columns for one in names):
                    return cls(separator, names, number)
        return cls()

    def cell(self, column: str) -> pl.Expr | None:
        """Take from each line the first column whose name matches the pattern, if there is one."""
        at = next((at for at, name in enumerate(self.names) if re.match(column, name)), None)
        if at is None:
            return None
        other = f"[^{self.separator}]"
        return pl.col("line").str.extract(rf'^(?:(?:"[^"]*"|{other})*[{self.separator}]){{{at}}}({other}*)')


def _name(header: _Header) -> pl.Expr:
    """Return each line's listed name.

    A URL gives none, since its host may serve many other people's pages.
    """
    cell = header.cell(NAME_COLUMN) if header.names else pl.col("line")
    if cell is None or header.cell(URL_COLUMN) is not None:
        return pl.lit(None, pl.String)
    name = cell.str.extract(r"""^[\s"']*([^\s,;|"':/]+)(?::\d+)?(?:$|["']|\s*[,;|\t]|\s+[\d.]+$)""")
    # A table with many types of indicator has file names too, which look like domains.
    kind = header.cell(TYPE_COLUMN) if header.cell(r"(?i)^(domain|host|fqdn)") is None else None
    wanted = pl.lit(True) if kind is None else kind.str.contains(r"(?i)domain|host|fqdn")
    return pl.when(wanted & name.str.contains(r"[^\d.]")).then(name)


def _address(header: _Header) -> pl.Expr:
    cell = header.cell(ADDRESS_COLUMN)
    cells = pl.col("line") if cell is None else cell
    four = r"(?:\d{1,3}\.){3}\d{1,3}"
    # A time of day has colons too, but neither a pair of them nor seven.
    six = r"(?:[0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}|[0-9A-Fa-f:]*::[0-9A-Fa-f:.]*"
    one = f"(?:{six}|{four})"
    entry = rf"{one}(?:/\d+| ?- ?{one})?"
    return cells.str.extract(rf"""(?:^|[\s,;|"'\[])({entry})(?:$|[\s,;|"'\]:])""")
