"""Synthetic Zeek logs for five regional sites, for the demo and for tests. No quality claim rests on them.

Sites use 10.N.0.0/16. Everything outside comes from the three ranges reserved for documentation: services
in 192.0.2.0/24, visitors in 198.51.100.0/24 and attackers in 203.0.113.0/24.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from fedids.core.storage import replacing
from fedids.simulation.synthetic.actors import ATTACKS, FLOWS_AN_HOUR, Scene, everyday

START = datetime(2026, 3, 2, 8, tzinfo=UTC)
SCANNER = "203.0.113.66"

_LIVE_START = START + timedelta(days=7)
_ATTACK_SHARE = 0.15
_EPISODE_FLOWS, _GUESSES = 150, 120
_ZEEK_TYPES = {"ts": "time", "duration": "interval", "proto": "enum"}
_ZEEK_TYPES |= {"id.orig_h": "addr", "id.resp_h": "addr", "id.orig_p": "port", "id.resp_p": "port"}


@dataclass(frozen=True)
class Region:
    """A site, with the one family that its labelled log `knows`, and the family that it first `meets` in live
    traffic.
    """

    number: int
    knows: str
    meets: str

    @property
    def network(self) -> str:
        return f"10.{self.number}.0.0/16"


REGIONS = {
    "north": Region(1, knows="dos", meets="brute-force"),
    "east": Region(2, knows="scan", meets="web-attack"),
    "south": Region(3, knows="brute-force", meets="botnet"),
    "west": Region(4, knows="web-attack", meets="dos"),
    "central": Region(5, knows="botnet", meets="web-attack"),
}
SCANNED_FIRST = ("north", "east", "south")
SCANNED_LATER = "west"


@dataclass(frozen=True)
class Episode:
    """One attack, from one outside address."""

    family: str
    address: str
    flows: int = _EPISODE_FLOWS


@dataclass(frozen=True)
class LiveLogs:
    """A site's unlabelled logs, one after another in time, and the attacks that are in the second."""

    quiet: Path
    attacked: Path
    later: Path
    planted: tuple[Episode, ...]


def site_traffic(
    site: str, flows: int, episodes: Sequence[Episode] = (), *, seed: int = 0, start: datetime = START
) -> pl.DataFrame:
    """Return about `flows` benign rows and the episodes' rows, in conn.log's columns, with labels."""
    number = REGIONS[site].number
    random = np.random.default_rng([seed, number, int(start.timestamp())])
    scene = Scene(random, f"10.{number}", _span(flows).total_seconds())
    parts = [_labelled(everyday(scene), "Benign", None)]
    for episode in episodes:
        attack = ATTACKS[episode.family]
        parts.append(_labelled(attack.run(scene, episode.address, episode.flows), "Malicious", attack.label))
    table = pl.concat(parts).sort("ts", maintain_order=True)
    return table.select(
        pl.col("ts") + start.timestamp(), _uids(random, table.height).alias("uid"), pl.exclude("ts")
    )


def write_conn_log(table: pl.DataFrame, path: Path, *, labelled: bool = True) -> Path:
    if not labelled:
        table = table.drop("label", "detailed-label")
    types = (
        _ZEEK_TYPES.get(name, "count" if dtype.is_integer() else "string")
        for name, dtype in table.schema.items()
    )
    header = [
        "#separator \\x09\n#set_separator\t,\n#empty_field\t(empty)\n#unset_field\t-\n#path\tconn",
        "\t".join(["#fields", *table.columns]),
        "\t".join(["#types", *types]),
    ]
    rows = table.write_csv(
        separator="\t", include_header=False, null_value="-", float_precision=6, quote_style="never"
    )
    with replacing(path) as stream:
        stream.write("\n".join([*header, rows]).encode())
    return path


def write_labelled_logs(
    folder: Path, flows: int = FLOWS_AN_HOUR, *, seed: int = 0, start: datetime = START
) -> dict[str, Path]:
    """Write FOLDER/SITE/conn.log for each region, with about `flows` rows.

    Its one attack makes up 15% of them.
    """
    attack_flows = max(round(_ATTACK_SHARE * flows), 3)
    count = max(attack_flows // _EPISODE_FLOWS, 3)
    logs = {}
    for site, region in REGIONS.items():
        addresses = (f"203.0.113.{100 + 25 * region.number + index % 25}" for index in range(count))
        episodes = [Episode(region.knows, address, attack_flows // count) for address in addresses]
        table = site_traffic(site, flows - attack_flows, episodes, seed=seed, start=start)
        logs[site] = write_conn_log(table, folder / site / "conn.log")
    return logs


def write_live_logs(
    folder: Path, flows: int = FLOWS_AN_HOUR, *, seed: int = 0, start: datetime = _LIVE_START, calm: int = 1
) -> dict[str, LiveLogs]:
    """Write three unlabelled logs of about `flows` rows in FOLDER/SITE for each region.

    Nothing happens in `quiet`, which is `calm` times as long. In `attacked` each site meets a family that
    only another had seen, and SCANNER sweeps three sites and guesses passwords there. In `later` it sends a
    fourth site three probes.
    """
    logs = {}
    for site, region in REGIONS.items():
        news = Episode(region.meets, f"203.0.113.{10 + region.number}", max(min(flows // 25, 150), 20))
        campaign = (
            [Episode("scan", SCANNER), Episode("brute-force", SCANNER, _GUESSES)]
            if site in SCANNED_FIRST
            else []
        )
        probes = [Episode("scan", SCANNER, 3)] if site == SCANNED_LATER else []
        stages: tuple[tuple[str, int, list[Episode]], ...]
        stages = (("0-quiet", calm, []), ("1-attacked", 1, [news, *campaign]), ("2-later", 1, probes))
        paths, begins = [], _LIVE_START
        for name, length, episodes in stages:
            table = site_traffic(site, length * flows, episodes, seed=seed, start=begins)
            begins += length * _span(flows)
            # Times are moved afterwards, so that a seed gives the same traffic whenever it starts.
            table = table.with_columns(pl.col("ts") + (start - _LIVE_START).total_seconds())
            paths.append(write_conn_log(table, folder / site / f"conn.{name}.log", labelled=False))
        quiet, attacked, later = paths
        logs[site] = LiveLogs(quiet, attacked, later, (news, *campaign))
    return logs


def _span(flows: int) -> timedelta:
    return timedelta(hours=flows / FLOWS_AN_HOUR)


def _labelled(table: pl.DataFrame, label: str, detail: str | None) -> pl.DataFrame:
    return table.with_columns(pl.lit(label).alias("label"), pl.lit(detail, pl.String).alias("detailed-label"))


def _uids(random: np.random.Generator, count: int) -> pl.Series:
    letters = random.choice(
        np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8), (count, 18)
    )
    letters[:, 0] = ord("C")
    return pl.Series(letters.view("S18").ravel()).cast(pl.String)
