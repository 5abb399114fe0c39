"""Which addresses and domains are a well-known vendor's own, according to MISP's warning lists.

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
VENDOR_NAMES = ("google", "microsoft")
SECURITY_VENDOR_NAMES = ("automated-malware-analysis", "security-provider-blogpost")
POPULAR_DOMAINS, DYNAMIC_DOMAINS, ABUSED_SITES = "tranco10k", "dynamic-dns", "lots-project"

# A shorter name, such as a three-letter one, begins many unrelated domains.
_SHORTEST_BRAND = 6


def vendor_of(address: str) -> str | None:
    """Name the vendor whose own services use the address. An address that anybody can rent has none."""
    try:
        number = number_of(address)
    except (OSError, ValueError):
        return None
    starts, vendors = _ranges()
    return vendors[bisect_right(starts, number) - 1]


def is_vendor_domain(domain: str) -> bool:
    """Tell whether a registered domain is a well-known vendor's, so that no outsider reads its lookups."""
    return domain.lower().removesuffix(".") in _domains()


def warning_list(name: str) -> list[str]:
    """Read the entries of one list. The package is not imported, since it would read all of its lists."""
    package = find_spec("pymispwarninglists")
    if package is None or package.origin is None:
        raise FedidsError("the package pymispwarninglists is missing. Install fedids again.")
    path = Path(package.origin).parent / "data/misp-warninglists/lists" / name / "list.json"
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


@cache
def _domains() -> frozenset[str]:
    """Find the domains that are both popular and listed as a vendor's, and that have no tenants.

    Popularity alone would admit wildcard and callback DNS services. A vendor's list alone would admit
    domains that have lapsed since it was written.
    """
    popular = set(warning_list(POPULAR_DOMAINS))
    popular.difference_update(entry.strip(".") for entry in warning_list(DYNAMIC_DOMAINS))

    def registered(*lists: str) -> set[str]:
        entries = (entry for name in lists for entry in warning_list(name))
        return popular.intersection(parent for entry in entries for parent in _parents(entry))

    # A site on which anybody can publish is left out under each of its top-level domains.
    platforms = {_brand(domain) for domain in registered(ABUSED_SITES)}
    security = {domain for domain in registered(*SECURITY_VENDOR_NAMES) if _brand(domain) not in platforms}
    # A scanner's lookups often go to a second domain, whose name begins with the vendor's.
    brands = tuple(brand for brand in map(_brand, security) if len(brand) >= _SHORTEST_BRAND)
    own = registered(*VENDOR_NAMES) | security | {domain for domain in popular if domain.startswith(brands)}
    # A leading dot marks a site that gives a subdomain to anybody.
    with_tenants = [entry for entry in warning_list(ABUSED_SITES) if entry.startswith(".")]
    return frozenset(own.difference(*map(_parents, with_tenants)))


def _brand(domain: str) -> str:
    return domain.partition(".")[0]


def _parents(name: str) -> list[str]:
    """List a name and the domains above it, without the top-level one."""
    labels = name.lower().strip("*.").split(".")
    return [".".join(labels[start:]) for start in range(len(labels) - 1)]
