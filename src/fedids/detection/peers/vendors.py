"""Which addresses are a well-known vendor's own, according to MISP's warning lists.

The lists come with the `pymispwarninglists` package. Each is read when it is first needed.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fedids.core.addresses import number_of
from fedids.core.errors import FedidsError

# Google's and GitHub's ranges are left out, because the same addresses serve their customers' programs.
SERVICE_RANGES = {"apple": "Apple", "microsoft-office365-ip": "Microsoft 365"}
# The lists of VPNs and data centres cannot be subtracted, because they hold all of Microsoft's networks.
RENTED_RANGES = (
    *("akamai", "amazon-aws", "cloudflare", "fastly", "google-gcp", "microsoft-azure"),
    *("microsoft-azure-china", "microsoft-azure-germany", "microsoft-azure-us-gov", "ovh-cluster"),
    "stackpath",
)


def vendor_of(address: str) -> str | None:
    """Name the vendor whose own services use the address. An address that anybody can rent has none."""
    try:
        number = number_of(address)
    except (OSError, ValueError):
        return None
    starts, vendors = _ranges()
    return vendors[bisect_right(starts, number) - 1]


def service_ranges() -> list[tuple[int, int]]:
    """The first and the last address of each range that has a vendor."""
    starts, vendors = _ranges()
    return [
        (first, after - 1)
        for first, after, vendor in zip(starts, starts[1:], vendors, strict=False)
        if vendor
    ]


def list_file(name: str) -> Path:
    """The package is not imported, since it would read all of its lists."""
    package = find_spec("pymispwarninglists")
    if package is None or package.origin is None:
        raise FedidsError("the package pymispwarninglists is missing. Install fedids again.")
    path = Path(package.origin).parent / "data/misp-warninglists/lists" / name / "list.json"
    if not path.is_file():
        raise FedidsError(f"{path} is missing. Install pymispwarninglists again.")
    return path


def warning_list(name: str) -> list[str]:
    """Read the entries of one list."""
    path = list_file(name)
    try:
        return list(json.loads(path.read_bytes())["list"])
    except (OSError, ValueError, KeyError) as error:
        raise FedidsError(f"cannot read {path}. Install pymispwarninglists again.") from error


def _bounds(name: str) -> Iterator[tuple[int, int]]:
    """Give the first address of each network in a list, and the address after its last."""
    for network in warning_list(name):
        address, _, prefix = network.partition("/")
        size = 1 << ((128 if ":" in address else 32) - int(prefix)) if prefix else 1
        first = number_of(address) // size * size
        yield first, first + size


@cache
def _ranges() -> tuple[list[int], list[str | None]]:
    """Divide all addresses into ranges. The result holds each range's first address and its vendor."""
    edges = sorted(
        (edge, step, SERVICE_RANGES.get(name, ""))
        for name in (*SERVICE_RANGES, *RENTED_RANGES)
        for bounds in _bounds(name)
        for edge, step in zip(bounds, (1, -1), strict=True)
    )
    starts: list[int] = [0]
    vendors: list[str | None] = [None]
    # This counts each vendor's networks that hold the present address. Rented ones have the empty name.
    depth = dict.fromkeys(["", *SERVICE_RANGES.values()], 0)
    for edge, step, owner in edges:
        depth[owner] += step
        vendor = next((name for name, networks in depth.items() if networks), None) or None
        if vendor != vendors[-1]:
            starts.append(edge)
            vendors.append(vendor)
    return starts, vendors
