"""Enforces actions in an nftables table of its own, whose elements time out even if fedids has stopped."""

import math
import shutil
import subprocess
from collections.abc import Sequence
from datetime import datetime
from typing import get_args

from fedids.core.addresses import parse_address
from fedids.core.errors import FedidsError
from fedids.outputs.response.actions import Action, AddressKind
from fedids.outputs.sinks.deadline import DEADLINE

TABLE = "inet fedids_response"
_SETS = [(kind, version) for kind in get_args(AddressKind) for version in (4, 6)]
# At this priority a source has not been translated yet, and after routing a destination has been.
_CHAINS = (("prerouting", "iif", "saddr"), ("postrouting", "oif", "daddr"))


class Nftables:
    name = "nftables"

    def __init__(self) -> None:
        if not (program := shutil.which("nft") or shutil.which("nft", path="/usr/sbin:/sbin")):
            raise FedidsError("--nftables needs the nft command. Install the nftables package.")
        self._program = program

    def apply(self, active: Sequence[Action], now: datetime) -> None:
        command = [self._program, "-f", "-"]
        try:
            done = subprocess.run(
                command,
                input=ruleset(active, now),
                capture_output=True,
                text=True,
                check=False,
                timeout=DEADLINE,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"nft did not finish within {DEADLINE:g} seconds") from None
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise OSError(f"nft failed ({cause}). It needs root, or CAP_NET_ADMIN.")


def ruleset(active: Sequence[Action], now: datetime) -> str:
    """Return a script that replaces the whole table in one transaction, so that no packet slips through."""
    lines = [f"add table {TABLE}", f"delete table {TABLE}", f"add table {TABLE}"]
    for kind, version in _SETS:
        lines.append(f"add set {TABLE} {kind}{version} {{ type ipv{version}_addr; flags timeout; }}")
    for hook, interface, end in _CHAINS:
        lines.append(f"add chain {TABLE} {hook} {{ type filter hook {hook} priority -300; }}")
        lines.append(f"add rule {TABLE} {hook} {interface} lo accept")
        for kind, version in _SETS:
            lines.append(
                f"add rule {TABLE} {hook} {'ip' if version == 4 else 'ip6'} {end} @{kind}{version} drop"
            )
    for action in active:
        # nftables reads a timeout of zero as "never". nft is privileged, so only parsed addresses reach it.
        seconds, address = math.ceil((action.expires - now).total_seconds()), parse_address(action.address)
        if seconds > 0 and address and (action.kind, address.version) in _SETS:
            lines.append(
                f"add element {TABLE} {action.kind}{address.version} {{ {address} timeout {seconds}s }}"
            )
    return "\n".join([*lines, ""])
