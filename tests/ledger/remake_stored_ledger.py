"""Remake the stored example of this version's ledger:  python -m tests.ledger.remake_stored_ledger

Once a version has been released its example must stay as it is. Raise the version and add another.
"""

import shutil
import tempfile
from pathlib import Path

from fedids.federation.embedded import federate
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.learning.settings import Training
from fedids.ledger.charter import VERSION, Schedule
from fedids.models.file import save_model
from fedids.simulation.attackers import AttackSettings, corrupt
from tests.federation.rig import approved, silence
from tests.learning.tables import table
from tests.paths import ROOT

STORED = ROOT / f"tests/stored/ledger-{VERSION}"
SMALL = {"hidden": (4,), "labels": "binary", "batch_size": 32, "local_steps": 10, "personalisation": "off"}


def main():
    """Three trainings on synthetic rows. The first is private, and its sketches exclude an attacker. In the
    second that attacker is barred for its size, a round is void, and another attacker objects. The first is
    then revoked, and the third training is an investigation."""
    sites = {f"site{n}": LocalLearner(SiteData(f"site{n}", table(seed=n), 0)) for n in range(6)}
    flipping = corrupt({"site4": sites["site4"]}, AttackSettings(name="sign-flip", strength=30), 0)
    wrecking = corrupt({"site5": sites["site5"]}, AttackSettings(name="wreck"), 0)
    with tempfile.TemporaryDirectory() as folder:
        with federate(sites | flipping | wrecking, Path(folder), seed=0) as federation:
            coordinator = federation.coordinator
            for site in list(sites)[:3]:
                silence(federation, site, lambda s: coordinator.chain.training == 2 and s.round == 3)
            coordinator.train(Training(**SMALL, rounds=2, epsilon=8), Schedule())
            coordinator.train(Training(**SMALL, rounds=4), Schedule())
            coordinator.amend(approved(federation, "revoke", federation.sites["site4"].identity.public))
            brief = Training(**SMALL, rounds=2)
            result = coordinator.train(brief, Schedule(), investigation=coordinator.investigation())
        STORED.mkdir(exist_ok=True)
        shutil.copyfile(Path(folder, "ledger.sqlite"), STORED / "ledger.sqlite")
        save_model(result.model, STORED / "model.safetensors")


if __name__ == "__main__":
    main()
