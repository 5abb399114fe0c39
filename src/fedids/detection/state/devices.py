"""Following a device from one address to the next, by its DHCP leases and by the MAC address of its frames.

A device keeps the key of the address at which it was first known, so a host that never moves keeps its key.
A lease is believed. The MAC address of a frame may be a router's, so it joins two addresses only on evidence:

- An address is the MAC's *own* if it does what no router forwards, or if its subnet shows several MACs.
- A MAC's own IPv6 addresses and one own IPv4 address are one device.
- An address *succeeds* another that had the MAC to itself for an hour, has fallen silent, and called the same
  peer. Both must be its own IPv4 addresses, or else temporary IPv6 addresses of one subnet.

A MAC is *shared* once it shows several hosts. It then joins nothing, and what it has joined is parted again.
"""

from typing import Any, NamedTuple

import numpy as np

from fedids.core.compiled import compiled, inlined, subroutine
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.state.tables.hash_table import Table, entry, find, is_full, mix, move, record

NAME_BYTES, _PEERS, _MACS_OF_A_LINK = 64, 8, 3
LINK = np.dtype(
    [
        ("mac", "i8"),  # or zero
        ("tenant", "i8"),
        ("address", "i8"),  # the source's key outside any tenant; `top` is the address's high half
        ("top", "i8"),
        ("subnet", "i8"),
        ("name", "i4"),  # a lease's place among the batch's host names
        ("traits", "u1"),
    ],
    align=True,
)
"""What the log says of the link that an event's source is on. Each event has one such row."""
# These are the bits of `traits`. A LOCAL address is link-local, and a PROVEN one has sent traffic that no
# router forwards. A TEMPORARY one is a random IPv6 address.
IPV6, LOCAL, PROVEN, TEMPORARY = 1, 2, 4, 8

ADDRESS = record(
    ("host", "i8"),  # the key of its events
    ("earlier", "i8"),  # the key of its events that began before `since`
    ("since", "f8"),
    ("mac", "i8"),  # the key of the MAC of its device, or zero
    ("former", "i8"),  # the key of the MAC that had it before
    ("address", "i8"),
    ("top", "i8"),
    ("last", "f8"),
    ("left", "f8"),  # when its device went on to another address
    ("seen_from", "i8"),  # the MAC of its latest frames at `sensor`
    ("sensor", "u4"),
    ("traits", "u1"),
    ("leased", "?"),
    ("founder", "?"),  # its device has its key from this address
    ("spent", "?"),  # a device has kept its first key
)
MAC = record(
    ("host", "i8"),
    # These six fields are by IP version. `current` is the key of the address that the MAC uses, and `next` is
    # that of an address that may be succeeding it.
    ("current", "i8", 2),
    ("since", "f8", 2),
    ("last", "f8", 2),
    ("next", "i8", 2),
    ("next_since", "f8", 2),
    ("peers", "i8", (2, _PEERS)),  # hashes of the current address's latest peers
    ("first", "f8"),
    ("number", "i8"),
    ("leased", "?"),
    ("shared", "?"),
    ("inferred", "?"),  # an address has succeeded another without a lease
    ("several", "?"),  # it holds leases for several hosts
)
SUBNET = record(("macs", "i8", _MACS_OF_A_LINK))
# A device's row has the key of its events. It is what incidents say of the device.
DEVICE = record(
    ("mac", "i8"),
    ("at", "i8"),  # the key of the address to reach it at, or zero if it has none
    ("address", "i8"),
    ("top", "i8"),
    ("used", "f8"),  # when that address was last used
    ("name", "u1", NAME_BYTES),
    ("is_news", "?"),  # it has changed since its incidents were last updated
)
_LASTS = 30 * DAY
# Flows may still begin at an address for a minute after it was left. It is silent after five without any.
_GRACE, _SILENT = MINUTE, 5 * MINUTE
_ALWAYS = -np.inf


class Tables(NamedTuple):
    addresses: Table
    macs: Table
    subnets: Table
    devices: Table


@compiled
def observe(first: int, tables: Tables, batch: Any, links: Any, names: Any) -> int:
    """Learn from leases and frames, and give each home end of an event the key of its device."""
    for row in range(first, len(batch)):
        if (
            is_full(tables.addresses)
            or is_full(tables.macs)
            or is_full(tables.subnets)
            or is_full(tables.devices)
        ):
            return row
        event, link = batch[row], links[row]
        if not event.flags & events.PLACED or _is_misdated(tables, event, link):
            continue
        source, target = event.source, event.target
        # Leases and sources that may be forged share one owner, and so crowd out only one another.
        event.owner = mix(source, 0) >> 32 | 1 if event.flags & events.COMPLETED else 0
        if event.flags & events.FROM_HOME:
            lent = 0
            if event.kind == events.LEASE:
                _lease(tables, event, link, names)
            elif link.mac:
                lent = _frame(tables, event, link)
            own = _as_source(tables, event)
            source = lent or own
        elif link.mac and events.is_inbound(event) and event.flags & events.UNICAST:
            _share(tables, _row(tables.macs, _mac_key(link), event), event)
        if event.flags & events.TO_HOME:
            target = _host_at(find(tables.addresses, target, event.start), target, event)
        event.owner = 0
        events.give_keys(event, source, target)
    return len(batch)


@inlined
def _mac_key(link: Record) -> int:
    return mix(link.mac, link.tenant)


@inlined
def _is_misdated(tables: Tables, event: Record, link: Record) -> bool:
    """Tell whether the event has a stray date that would make its address or MAC look expired."""
    if not event.flags & events.STRAY:
        return False
    address, mac = find(tables.addresses, event.source, _ALWAYS), find(tables.macs, _mac_key(link), _ALWAYS)
    return bool(0 < address.expires < event.start or 0 < mac.expires < event.start)


@subroutine
def _row(table: Table, key: int, event: Record) -> Record:
    row = entry(table, key, event, event.start)
    row.expires = max(row.expires, event.end + _LASTS)
    return row


@inlined
def _host_at(address: Record, key: int, event: Record) -> int:
    if address.expires == 0:
        return key
    return int(address.host if event.start >= address.since else address.earlier)


@subroutine
def _address(tables: Tables, event: Record, link: Record) -> Record:
    address = _row(tables.addresses, event.source, event)
    if address.host == 0:
        address.host = address.earlier = address.key
        address.address, address.top = link.address, link.top
    address.traits |= link.traits
    return address


@subroutine
def _as_source(tables: Tables, event: Record) -> int:
    """Note that the event's source address is in use, and return the key of the host that uses it."""
    if find(tables.addresses, event.source, event.start).expires == 0:
        return int(event.source)
    address = _row(tables.addresses, event.source, event)
    if address.mac:
        mac = _row(tables.macs, address.mac, event)
        is_parted = mac.shared and not address.leased and (mac.inferred or not address.founder)
        if is_parted or (address.left and event.start > address.left + _GRACE):
            _part(tables, address, event)
        elif event.start >= address.since and not address.left:
            device = _row(tables.devices, address.host, event)
            if device.at == address.key:
                device.used = max(device.used, event.start)
            elif device.at == 0 or event.start > device.used + DAY:
                _reach_at(device, address, event)
    address.last = max(address.last, event.start)
    return _host_at(address, event.source, event)


@inlined
def _reach_at(device: Record, address: Record, event: Record) -> None:
    """Make this the address at which incidents place the device, unless it is link-local and there is
    another.
    """
    if device.at == 0 or not address.traits & LOCAL:
        device.is_news |= device.at != address.key
        device.at = address.key
        device.address = address.address
        device.top = address.top
        device.used = event.start


@inlined
def _give(address: Record, host: int, event: Record) -> None:
    """Give the address's events this host's key, from the event's time on."""
    if host != address.host:
        address.earlier, address.host, address.since = address.host, host, event.start


@subroutine
def _part(tables: Tables, address: Record, event: Record) -> None:
    """Separate the address from its device. From this event on it is a host of its own."""
    device = _row(tables.devices, address.host, event)
    if device.at == address.key:
        device.at, device.is_news = 0, True
    mac = _row(tables.macs, address.mac, event)
    for version in range(2):
        if mac.current[version] == address.key:
            mac.current[version] = 0
    _give(address, mix(address.key, int(event.start)) if address.spent else address.key, event)
    address.former, address.mac, address.left = address.mac, 0, 0
    address.leased = address.founder = False


@subroutine
def _join(tables: Tables, mac: Record, address: Record, event: Record, link: Record) -> Record:
    """Make the address a part of the MAC's device from this event on, and return that device."""
    if mac.host == 0:
        mac.host, address.founder, address.spent = address.host, True, True
    _give(address, mac.host, event)
    address.mac, address.left = mac.key, 0
    device = _row(tables.devices, mac.host, event)
    device.is_news |= device.mac != link.mac
    device.mac = link.mac
    # Firewalls and analysts mostly know a device by its IPv4 address.
    if device.at == 0 or device.top != 0 or not address.traits & IPV6:
        _reach_at(device, address, event)
    return device


@subroutine
def _move(tables: Tables, mac: Record, version: int, address: Record, event: Record) -> None:
    """Make this the MAC's current address. The device leaves the one before it."""
    if mac.current[version] == address.key:
        return
    if find(tables.addresses, mac.current[version], event.start).mac == mac.key:
        _row(tables.addresses, mac.current[version], event).left = event.start
    mac.current[version], mac.next[version] = address.key, 0
    mac.since[version] = mac.last[version] = event.start


@subroutine
def _lease(tables: Tables, event: Record, link: Record, names: Any) -> None:
    """Apply a DHCP lease, which gives the event's source address to a MAC."""
    mac, address = _row(tables.macs, _mac_key(link), event), _address(tables, event, link)
    version = address.traits & IPV6
    if (address.leased and event.start < address.since) or (mac.leased and event.start < mac.since[version]):
        return  # a later lease was read first
    if address.mac and address.mac != mac.key:
        if not address.leased and address.founder and _row(tables.macs, address.mac, event).shared:
            address.mac = 0  # the same host was taken for the router in front of it
        else:
            _part(tables, address, event)
    # A VPN server renews one client's lease while its other clients go on using theirs.
    stayed_in_use = address.since < event.start - _SILENT < address.last
    mac.several |= address.mac == 0 and address.former == mac.key and stayed_in_use and mac.leased
    if mac.several:
        return
    if mac.shared and mac.inferred:  # its old key stood for several hosts
        mac.host, mac.inferred = 0, False
    device = _join(tables, mac, address, event, link)
    _move(tables, mac, version, address, event)
    mac.leased = address.leased = True
    if names[link.name, 0]:
        for place in range(NAME_BYTES):
            device.is_news |= device.name[place] != names[link.name, place]
            device.name[place] = names[link.name, place]


@subroutine
def _share(tables: Tables, mac: Record, event: Record) -> None:
    """Note that the MAC stands for several hosts, as a router's does."""
    if mac.shared:
        return
    mac.shared = True
    if mac.leased:
        mac.inferred = False
    elif mac.host:
        device = _row(tables.devices, mac.host, event)
        device.at, device.is_news = 0, True
        # After a wrong succession, nobody can tell whose the incidents are, so they stay under the MAC.
        if not mac.inferred:
            device.mac = 0


@subroutine
def _frame(tables: Tables, event: Record, link: Record) -> int:
    """Learn from a flow's source MAC address. Return a host's key to use for this flow alone, or zero."""
    mac = _row(tables.macs, _mac_key(link), event)
    if mac.shared:
        return 0
    if mac.first == 0:
        mac.first, mac.number = event.start, link.mac
    address = _address(tables, event, link)
    if event.start < address.since or not _is_from(tables, mac, address, event):
        return 0
    if address.mac == mac.key and address.left:
        if event.start > address.left + _GRACE and not address.leased:
            _share(tables, mac, event)
        return 0
    is_settled = event.start >= mac.first + _SILENT
    is_own = (_is_on_link(tables, mac, event, link) and is_settled) or address.traits & PROVEN != 0
    if address.traits & LOCAL:
        # Routers have such an address too, so it must not be the one that makes a device.
        if address.mac == 0 and mac.host:
            _join(tables, mac, address, event, link)
    elif is_own and address.traits & IPV6:
        if address.mac == 0:
            _join(tables, mac, address, event, link)
    else:
        return _follow(tables, mac, address, is_own, event, link)
    return 0


@inlined
def _is_from(tables: Tables, mac: Record, address: Record, event: Record) -> bool:
    """Tell whether the address may be this MAC's. It is not if another device has it, or the MAC forwards."""
    is_changed = address.sensor == event.sensor and address.seen_from != mac.key
    is_taken = address.mac != 0 and address.mac != mac.key
    was_silent = event.start > address.last + _SILENT
    if is_taken and is_changed and was_silent and address.seen_from == address.mac:
        _part(tables, address, event)
    elif is_taken or (is_changed and not was_silent and address.mac == 0):
        # A lease may be logged after the first flows of the address's next device.
        if not (is_changed and address.leased):
            _share(tables, mac, event)
        return False
    elif is_changed and address.leased and address.seen_from != address.former:
        _replace_holder(tables, mac, address, event)
    address.seen_from, address.sensor = mac.key, event.sensor
    return True


@subroutine
def _replace_holder(tables: Tables, mac: Record, address: Record, event: Record) -> None:
    """Correct a lease that was taken for a renewal, though the address's frames came from another MAC."""
    before, key = find(tables.macs, address.seen_from, event.start), address.earlier
    if before.expires == 0 or before.shared:
        return
    if address.founder:
        key, mac.host = mac.host, mix(address.key, int(event.start))
        move(tables.devices, key, mac.host, event).is_news = True
        _give(address, mac.host, event)
    device = _row(tables.devices, key, event)
    device.mac, device.is_news, address.spent = before.number, True, True


@inlined
def _is_on_link(tables: Tables, mac: Record, event: Record, link: Record) -> bool:
    """Tell whether the sensor is on the source's own link, as three MACs in one subnet show.

    A subnet behind a router shows only that router's MAC, or the two of a redundant pair.
    """
    macs = _row(tables.subnets, mix(link.subnet, event.sensor), event).macs
    for place in range(_MACS_OF_A_LINK):
        if macs[place] == 0 or macs[place] == mac.key or find(tables.macs, macs[place], event.start).shared:
            if macs[_MACS_OF_A_LINK - 1] != mac.key:
                macs[place] = mac.key
            break
    return bool(macs[_MACS_OF_A_LINK - 1] != 0)


@inlined
def _follow(tables: Tables, mac: Record, address: Record, is_own: bool, event: Record, link: Record) -> int:
    """Follow a MAC from one IPv4 address to the next, or between IPv6 ones not known to be its own.

    Until the old address has fallen silent, the new one is not the device's. But its flows to the device's
    recent peers must count for the device, which would otherwise pass for a second user of them. The result
    is the device's key for such a flow, and otherwise zero.
    """
    version, peer = address.traits & IPV6, mix(event.target, events.service_port(event))
    if mac.current[version] == 0:
        _move(tables, mac, version, address, event)
    if mac.current[version] == address.key:
        if mac.next[version] and event.start > mac.next_since[version] + _GRACE:
            _share(tables, mac, event)
        elif is_own and address.mac == 0 and mac.next[version] == 0:
            _join(tables, mac, address, event, link)
        mac.last[version], mac.peers[version, peer % _PEERS] = max(mac.last[version], event.start), peer
        return 0
    if mac.next[version] != address.key:
        if mac.next[version] or event.start < mac.last[version] - _GRACE:
            _share(tables, mac, event)
            return 0
        mac.next[version], mac.next_since[version] = address.key, event.start
    before = find(tables.addresses, mac.current[version], event.start)
    if version:
        alike = before.traits & address.traits & TEMPORARY != 0 and before.top == address.top
        succeeds = alike and mac.next_since[version] < mac.last[version] + HOUR and before.mac in (0, mac.key)
    else:
        succeeds = is_own and before.mac == mac.key
    if (
        not succeeds
        or mac.peers[version, peer % _PEERS] != peer
        or mac.last[version] < mac.since[version] + HOUR
    ):
        return 0
    if event.start < mac.last[version] + _SILENT:
        return int(before.host)
    if before.mac == 0:
        _join(tables, mac, _row(tables.addresses, before.key, event), event, link)
    _join(tables, mac, address, event, link)
    _move(tables, mac, version, address, event)
    mac.inferred = True
    return 0
