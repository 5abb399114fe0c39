"""Reading a site's list of assets: a table of addresses or ranges, with names, owners and importance."""

import re
from collections.abc import Iterator, Mapping
from ipaddress import ip_address, ip_network, summarize_address_range
from pathlib import Path

from fedids.core.addresses import Network
from fedids.core.errors import FedidsError
from fedids.detection.incidents.assets import AssetEntry
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Asset
from fedids.flows.shapes.shape import Header, NotFlowsError
from fedids.flows.user_tables import read_user_table

_LARGEST, _LONGEST_TEXT = 16 << 20, 200
# Each column may have any of these headings. If a table has several of them, the first counts.
_HEADINGS = {
    "address": "address addresses ip ips ip_address ipaddress ipv4 range ip_range cidr network subnet",
    "name": "name hostname host_name asset asset_name host computer computer_name device device_name",
    "owner": "owner owned_by asset_owner contact team department",
    "importance": "importance criticality priority",
    "tenant": "tenant",
}
_IMPORTANCE = {"normal": "medium", **{name: name for name in SEVERITIES}}
_NO_ADDRESS = ("dhcp", "dynamic", "n/a", "na", "none", "tbd", "unknown")
_EXAMPLE = "Its first line should be like: address,name,owner,importance"


def read_assets(path: Path) -> tuple[list[AssetEntry], list[str]]:
    """Return the file's entries, and the names of the columns that were not used."""
    try:
        table, lines, written = read_user_table(path, _LARGEST, lambda one: "address" in _columns_in(one))
        columns = _columns_in(Header(written))
        if "address" not in columns or not columns.keys() - {"address", "tenant"}:
            raise NotFlowsError
        entries: dict[object, tuple[int, AssetEntry]] = {}
        for line, row in zip(lines, table.select(**columns).iter_rows(named=True), strict=True):
            for entry in _entries_in(row, line):
                earlier, other = entries.setdefault((entry.networks, entry.tenant), (line, entry))
                if other.asset != entry.asset:
                    raise FedidsError(f"lines {earlier} and {line} say different things of {entry.text}.")
        if not entries:
            raise FedidsError("it has a header but no address.")
    except NotFlowsError as error:
        cause = f"{error} " if "UTF-8" in str(error) else ""
        needs = "a list of assets needs a column of addresses, and one of names, owners or importance."
        raise FedidsError(f"{path}: {cause or needs} {_EXAMPLE}") from None
    except FedidsError as error:
        raise FedidsError(f"{path}: {error}") from None
    unused = [name for key, name in written.items() if name and key not in columns.values()]
    return [entry for _, entry in entries.values()], unused


def _columns_in(header: Header) -> dict[str, str]:
    """Find the key of each column that the header has."""
    found = {name: [key for key in keys.split() if key in header.written] for name, keys in _HEADINGS.items()}
    return {name: keys[0] for name, keys in found.items() if keys}


def _entries_in(row: Mapping[str, str | None], line: int) -> Iterator[AssetEntry]:
    """Yield an entry for each address in a row. A row with none, such as a phone's or a note, has none."""
    name, owner, importance, tenant = (
        " ".join((row.get(column) or "").split()) or None
        for column in ("name", "owner", "importance", "tenant")
    )
    for text in filter(None, (name, owner, tenant)):
        if "\ufffd" in text:
            raise FedidsError(f"line {line} is not UTF-8. Save the file as 'CSV UTF-8'.")
        if len(text) > _LONGEST_TEXT:
            raise FedidsError(f"line {line}: a name or an owner may have {_LONGEST_TEXT} characters at most.")
    if importance and importance.lower() not in _IMPORTANCE:
        # Whether 1 is the most important or the least differs between lists, so numbers are refused too.
        raise FedidsError(
            f"line {line}: '{importance[:40]}' is no importance. Write {', '.join(SEVERITIES)} or nothing."
        )
    asset = Asset(name, owner, _IMPORTANCE[importance.lower()] if importance else None)
    cell = "" if (row["address"] or "").lower() in _NO_ADDRESS else row["address"] or ""
    cell = re.sub(r"\s*[-\u2013]\s*", "-", re.sub(r"\s*/\s*|\s+(?=255\.)", "/", cell))
    for text in re.findall(r"[^\s,;|]+", cell):
        try:
            yield AssetEntry(text, _networks_of(text), asset, tenant)
        except (ValueError, TypeError):
            raise FedidsError(
                f"line {line}: '{text[:60]}' is not an address, a network like 10.1.0.0/16, "
                "or a range like 10.1.0.5-10.1.0.20."
            ) from None


def _networks_of(text: str) -> tuple[Network, ...]:
    first, dash, last = text.partition("-")
    if dash:
        last = f"{first.rpartition('.')[0]}.{last}" if last.isdecimal() else last
        return tuple(summarize_address_range(ip_address(first), ip_address(last)))
    try:
        return (ip_network(text),)
    except ValueError:  # an interface, such as 10.0.0.7/24, is one machine and not its network
        ip_network(text, strict=False)
        return (ip_network(text.partition("/")[0]),)
