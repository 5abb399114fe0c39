"""Keeping an incident's host at the address that its device has now."""

from collections.abc import Iterable
from dataclasses import replace

from fedids.detection.incidents.incident import Incident
from fedids.detection.traffic.devices import Device

_MOST_ADDRESSES = 20


def located(incident: Incident, device: Device | None, used: Iterable[str] = ()) -> Incident:
    """Return the incident at its device's address. `used` are the source addresses of its new flows.

    A device without an address is shown by its MAC address, so that nothing is done to the address's next
    holder.
    """
    if incident.role != "source" or not incident.host or not (device or used):
        return incident
    addresses = tuple(dict.fromkeys([*(incident.addresses or [incident.host]), *used]))[-_MOST_ADDRESSES:]
    host = incident.host
    if device:  # without a MAC address it has turned out to be no device, and only the flows can tell
        host = device.address or device.mac if device.mac else addresses[-1]
    incident = replace(incident, host=host, addresses=() if addresses == (host,) else addresses)
    return replace(incident, mac=device.mac, host_name=device.name) if device else incident
