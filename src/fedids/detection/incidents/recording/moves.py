"""Keeping an incident's host at the address that its device has now."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedids.detection.incidents import Incident
from fedids.detection.ingest.links import mac_text
from fedids.features.keys import address_of_key

_MOST_ADDRESSES = 20


@dataclass(frozen=True)
class Device:
    address: str | None
    """It has none once its last one has gone to another device."""
    mac: str | None
    name: str | None

    @classmethod
    def of(cls, row: np.void) -> Self:
        """Read a row of `DEVICE`."""
        return cls(
            address_of_key(int(row["address"]), int(row["top"])) if row["at"] else None,
            mac_text(int(row["mac"])) if row["mac"] else None,
            row["name"].tobytes().rstrip(b"\0").decode(errors="ignore") or None,
        )


def located(incident: Incident, device: Device | None, used: Iterable[str] = ()) -> Incident:
    """The incident at its device's address. `used` are the sources of its new flows.

    A device without an address stands under its MAC address, so that nothing is done to the next holder.
    """
    if incident.role != "source" or not incident.host or not (device or used):
        return incident
    addresses = tuple(dict.fromkeys([*(incident.addresses or [incident.host]), *used]))[-_MOST_ADDRESSES:]
    host = incident.host
    if device:  # without a MAC address it has turned out to be no device, and only the flows can tell
        host = device.address or device.mac if device.mac else addresses[-1]
    incident = replace(incident, host=host, addresses=() if addresses == (host,) else addresses)
    return replace(incident, mac=device.mac, host_name=device.name) if device else incident
