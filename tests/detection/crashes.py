"""A detector that is killed again and again while its log rotates and its SIEM comes and goes."""

import gzip
import json
import random
import shutil
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass

from fedids.detection.run import detect
from fedids.detection.store.database import Store
from tests.detection.support import HEADER, chat, detecting, ordinary, scan, until


class Sensor:
    """Writes conn.log in pieces that ignore line ends, and rotates it in the ways that operators do."""

    WAYS = ("rename", "gzip", "copytruncate", "zeek")

    def __init__(self, folder):
        self.log, self._rotations, self._unwritten = folder / "current" / "conn.log", 0, ""
        self.log.parent.mkdir(parents=True)
        self.log.write_text(HEADER)

    def write(self, text, hold_back=0):
        text = self._unwritten + text
        with self.log.open("a") as file:
            file.write(text[: len(text) - hold_back])
        self._unwritten = text[len(text) - hold_back :]

    def rotate(self, way):
        self._rotations += 1
        old = self.log.with_name(f"conn.log.{self._rotations}")
        time.sleep(0.01)  # files are ordered by their times, which the kernel keeps coarsely
        if way == "copytruncate":
            shutil.copy(self.log, old)
            self.log.write_text("")
            return
        self.write("#close\n")
        self.log.rename(old)
        self.log.write_text(HEADER)
        if way != "rename":
            archive = self.log.parents[1] / "2023-11-15" / f"conn.{self._rotations:02}:00:00-00:00:00.log.gz"
            archive.parent.mkdir(exist_ok=True)
            (archive if way == "zeek" else old.with_name(f"{old.name}.gz")).write_bytes(
                gzip.compress(old.read_bytes())
            )
            old.unlink()


@dataclass(frozen=True)
class Outcome:
    expected: dict
    """Flows by incident id, from one undisturbed reading of the same traffic."""
    stored: dict
    received: dict
    """The ids of the alerts that arrived, by host and family. A listed host has its incident's id."""
    rotations: int
    outages: int


def survive(model_file, folder, kills, siem, switch, seed=0):
    """Run the detector through its crashes. `switch(up)` brings the SIEM up or down."""
    dice, sensor, traffic = random.Random(seed), Sensor(folder / "logs"), []
    arguments = (model_file, sensor.log, "--state", folder / "state", "--to", siem.url)
    rotations = outages = 0

    def act():
        nonlocal rotations
        step = len(traffic)
        host = f"10.{1 + step // 250}.{step % 250}"
        lines = [*ordinary(0.1, 600 * step, step), chat(600 * step, f"{host}.1", f"{host}.2")]
        traffic.append("".join(lines + scan(600 * step, f"{host}.3", 40)))
        # The scan is cut in two, so that it is found only if the host context survives.
        sensor.write(traffic[-1], hold_back=dice.randrange(3000))
        if dice.random() < 0.4:
            sensor.rotate(Sensor.WAYS[rotations % len(Sensor.WAYS)])
            rotations += 1

    def get_going():
        with Store(folder / "state") as store:
            before = store.status().rows_read
            act()
            until(lambda: store.status().rows_read > before)

    for kill in range(kills):
        outage = kill % 3 == 1
        outages += outage
        with detecting(*arguments, stderr=subprocess.PIPE) as process:
            if kill == 0 or dice.random() < 0.9:
                assert "following" in process.stderr.readline(), process.communicate(timeout=10)
                if dice.random() < 0.7:
                    # Or on a slow machine every kill would fall in the first batch.
                    get_going()
            for _ in range(dice.randrange(1, 5)):
                act()
                time.sleep(dice.random() * 0.25)
                if outage:
                    switch(False)
                    outage = None
            assert process.poll() is None, process.stderr.read()
        for _ in range(dice.randrange(4)):
            act()
        if outage is None:
            switch(True)

    sensor.write("")
    (folder / "whole.log").write_text(HEADER + "".join(traffic))
    whole = detect(model_file, folder / "whole.log")
    with detecting(*arguments, stderr=subprocess.DEVNULL), Store(folder / "state") as store:
        # The backlog may be long, so only a standstill is a failure.
        while (read := store.status().rows_read) < whole.counts.rows:
            until(lambda: store.status().rows_read > read)
        # A shared alert's last revision would otherwise wait for its pause to end.
        until(lambda: store.retry_now() or not store.run("SELECT 1 FROM outbox"))
        stored = {incident.id: incident.count for incident in store.incidents(limit=-1)}
    time.sleep(0.2)
    received, ids = defaultdict(list), {(one.host, one.family): one.id for one in whole.incidents}
    for alert in map(json.loads, siem.bodies):
        about = alert["fedids"]
        for host in about.get("hosts", ()):
            received[host, about["family"]].append(ids[host, about["family"]])
        if "hosts" not in about:
            received[about.get("host"), about["family"]].append(alert["event"]["id"])
    return Outcome({i.id: i.count for i in whole.incidents}, stored, received, rotations, outages)
