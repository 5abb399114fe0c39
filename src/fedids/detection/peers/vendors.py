"""Which addresses are a vendor's own and which a cloud rents out, according to MISP's warning lists."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache

from fedids.core.addresses import number_of
from fedids.detection.peers.lists import warning_list

# Google's and GitHub's ranges are left out, because the same addresses serve their customers' programs.
SERVICE_RANGES = {"apple": "Apple", "microsoft-office365-ip": "Microsoft 365"}
# The lists of VPNs and data centres cannot be subtracted, because they hold all of Microsoft's networks.
RENTED_RANGES = (
    *("akamai", "amazon-aws", "cloudflare", "fastly", "google-gcp", "microsoft-azure"),
    *("microsoft-azure-china", "microsoft-azure-germany", "microsoft-azure-us-gov", "ovh-cluster"),
    "stackpath",
)


# A provider has one or more lists, whose names begin with its key here.
_PROVIDERS = {
    "amazon-aws": "Amazon Web Services",
    "google-gcp": "Google Cloud",
    "microsoft-azure": "Microsoft Azure",
    "ovh": "OVHcloud",
    "stackpath": "StackPath",
}


def vendor_of(address: str) -> str | None:
    """Name the vendor whose own services use the address. An address that anybody can rent has none."""
    owner = _owner_of(address)
    return owner if owner in SERVICE_RANGES.values() else None


def provider_of(address: str) -> str | None:
    """Name the cloud or content delivery network that rents the address to its customers."""
    owner = _owner_of(address)
    return None if owner in SERVICE_RANGES.values() else owner


def service_ranges() -> list[tuple[int, int]]:
    """Return the first and the last address of each range that is a vendor's own."""
    starts, owners = _ranges()
    return [
        (first, after - 1)
        for first, after, owner in zip(starts, starts[1:], owners, strict=False)
        if owner in SERVICE_RANGES.values()
    ]


def _owner_of(address: str) -> str | None:
    try:
        number = number_of(address)
    except (OSError, ValueError):
        return None
    starts, owners = _ranges()
    return owners[bisect_right(starts, number) - 1]


def _provider_of_list(name: str) -> str:
    return next((title for key, title in _PROVIDERS.items() if name.startswith(key)), name.title())


def _bounds(name: str) -> Iterator[tuple[int, int]]:
    """Yield the first address of each network in a list, and the address after its last."""
    for network in warning_list(name):
        address, _, prefix = network.partition("/")
        size = 1 << ((128 if ":" in address else 32) - int(prefix)) if prefix else 1
        first = number_of(address) // size * size
        yield first, first + size


@cache
def _ranges() -> tuple[list[int], list[str | None]]:
    """Divide all addresses into ranges, and return each range's first address and its owner.

    Where lists overlap, a provider counts before a vendor, and an earlier list before a later one.
    """
    owner_of_list = {name: _provider_of_list(name) for name in RENTED_RANGES} | SERVICE_RANGES
    edges = sorted(
        (edge, step, owner)
        for name, owner in owner_of_list.items()
        for bounds in _bounds(name)
        for edge, step in zip(bounds, (1, -1), strict=True)
    )
    starts: list[int] = [0]
    owners: list[str | None] = [None]
    # This counts each owner's networks that hold the present address.
    depth = dict.fromkeys(owner_of_list.values(), 0)
    for edge, step, owner in edges:
        depth[owner] += step
        first = next((name for name, networks in depth.items() if networks), None)
        if edge == starts[-1]:
            owners[-1] = first
        elif first != owners[-1]:
            starts.append(edge)
            owners.append(first)
    return starts, owners
