"""How much memory a detector's data may take."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedids.core.errors import FedidsError

LEAST = 100_000_000
DEFAULT_SHARE = 0.25
"""By default a detector takes this share of the machine's memory, or of its container's or service's limit.
"""


def parse_size(text: str) -> int:
    """Return the bytes in a size such as "150MB" or "2GiB". A bare number means megabytes."""
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?(b?)\s*", text.lower())):
        raise FedidsError(f"--memory: '{text}' is not a size, such as 150MB or 2GB.")
    number, unit, binary, byte = match.groups()
    power = 1 + "kmgt".index(unit) if unit else 0 if byte else 2
    return int(float(number) * (1024 if binary else 1000) ** power)


def checked_size(text: str) -> int:
    if (size := parse_size(text)) < LEAST:
        raise FedidsError(f"--memory: a detector needs at least {LEAST // 10**6}MB for its data.")
    return size


def default_size(root: Path = Path("/")) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(int(DEFAULT_SHARE * min([machine, *_group_limits(root)])), LEAST)


def _group_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's control group and its parents, under cgroup v1 or v2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    with suppress(OSError, ValueError):  # a group without a limit has "max"
                        yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
