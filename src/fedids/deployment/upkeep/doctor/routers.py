"""Checks of the ports on which a detector listens to routers."""

import socket
from collections.abc import Sequence
from pathlib import Path

from fedids.deployment.upkeep.doctor.results import Remarks
from fedids.detection.store.lock import is_running
from fedids.listening.collector import find_programs
from fedids.listening.ports import SOCKET_BYTES, Exporters, ports_in


def check_ports(sources: Sequence[Path | str], exporters: Sequence[str], state: Path) -> Remarks:
    """Check each port by binding it for a moment, unless the detector of this `state` runs and may
    hold it.
    """
    listed = Exporters(exporters)
    for port in ports_in(sources, listed):
        daemon, _ = find_programs(port.is_sflow)
        port.resolve(listed)
        if not is_running(state):
            with port.bind(listed) as bound:
                if bound.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) < SOCKET_BYTES:
                    yield (
                        "note",
                        "the kernel grants a port only a small buffer, so a burst of datagrams may be lost. "
                        f"Run: sysctl -w net.core.rmem_max={SOCKET_BYTES}",
                    )
        yield "ok", f"{port} is decoded by {daemon}"
