"""Reading the devices that the engine follows from address to address. `state.devices` writes them."""

from typing import NamedTuple

import numpy as np

from fedids.core.arrays import gather, join
from fedids.detection.state.tables.storage import unpacked
from fedids.detection.traffic.pages import Query
from fedids.detection.traffic.rows import address_keys, address_text

DEVICES = "devices"


class Device(NamedTuple):
    address: str | None
    """The address that it last had, or None if that has gone to another device."""
    mac: str | None
    name: str | None

    def is_called(self, text: str) -> bool:
        return text.lower() in (self.address, self.mac, self.name.lower() if self.name else None)


def stored_devices(query: Query) -> dict[int, Device]:
    """Return the devices as of the detector's last commit, by the key of their flows."""
    stored = query("SELECT content FROM summaries WHERE name = ? ORDER BY number", DEVICES)
    if not (parts := [unpacked(content) for (content,) in stored]):
        return {}
    rows = join(parts)[::-1]
    rows = gather(rows, np.unique(rows["key"], return_index=True)[1])
    rows = gather(rows, (rows["expires"] > 0) & (rows["mac"] != 0))
    return dict(zip(rows["key"].tolist(), devices_in(rows), strict=True))


def devices_in(rows: np.ndarray) -> list[Device]:
    """Read rows of the engine's table of devices."""
    tops = rows["top"].astype(np.uint64)
    bottoms = rows["address"].astype(np.uint64) - address_keys(tops, np.zeros_like(tops))
    names = np.ascontiguousarray(rows["name"]).view(f"S{rows['name'].shape[1]}").ravel()
    columns = (column.tolist() for column in (rows["at"], tops, bottoms, rows["mac"], names))
    return [
        Device(
            address=address_text(top, bottom) if at else None,
            mac=mac.to_bytes(6).hex(":") if mac else None,
            name=name.decode(errors="ignore") or None,
        )
        for at, top, bottom, mac, name in zip(*columns, strict=True)
    ]
