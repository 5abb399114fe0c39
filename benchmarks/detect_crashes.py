"""`kill -9` at random points, with every kind of rotation and outages of a real rsyslog.

python -m benchmarks.detect_crashes [KILLS]
"""

import sys
import tempfile
from pathlib import Path

from fedids.models.file import save_model
from tests.detection.crashes import survive
from tests.detection.support import rule_model
from tests.outputs.receivers import Rsyslog


def main(kills=100):
    with tempfile.TemporaryDirectory() as name, Rsyslog(Path(name)) as siem:
        folder = Path(name)
        save_model(rule_model(), folder / "model.safetensors")
        outcome = survive(
            folder / "model.safetensors", folder, kills, siem, lambda up: siem.start() if up else siem.stop()
        )
    arrived = [id for ids in outcome.received.values() for id in ids]
    faults = {
        "lost": len(set(outcome.expected) - set(arrived)),
        "with an id that an undisturbed run does not give": len(set(arrived) - set(outcome.expected)),
        "with a wrong count": sum(outcome.stored.get(id) != count for id, count in outcome.expected.items()),
    }
    print(f"{kills} kills, {outcome.rotations} rotations, {outcome.outages} outages")
    print(f"{len(outcome.expected)} incidents, {len(arrived) - len(set(arrived))} alerts sent again")
    for fault, count in faults.items():
        print(f"{count} {fault}")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
