"""Remake the stored example of this version's ledger:  python -m tests.ledger.remake_stored_ledger

Once a version has been released its example must stay as it is. Raise the version and add another.
"""

import shutil
import tempfile
from pathlib import Path

from fedids.federation.embedded import federate
from fedids.learning.local import LocalLearner
from fedids.learning.settings import Training
from fedids.learning.site_data import SiteData
from fedids.ledger.charter import VERSION, Schedule
from fedids.models.file import save_model
from fedids.simulation.attackers import AttackSettings, corrupt
from tests.federation.rig import approved, silence
from tests.learning.tables import table

STORED = Path(__file__).parents[1] / f"stored/ledger-{VERSION}"
SMALL = {"hidden": (4,), "labels": "binary", "batch_size": 32, "local_steps": 10, "personalisation": "off"}


def main():
    """Two trainings on synthetic rows. In the first an attacker is excluded and barred, and a round is void.
    It is then revoked, and the second training is private."""
    honest = {f"site{n}": LocalLearner(SiteData(f"site{n}", table(seed=n), 0)) for n in range(7)}
    attackers = corrupt(honest, AttackSettings(name="sign-flip", strength=20), 0)
    with tempfile.TemporaryDirectory() as folder:
        with federate(honest | attackers, Path(folder), seed=0) as federation:
            coordinator = federation.coordinator
            for site in list(honest)[:4]:
                silence(federation, site, lambda s: coordinator.chain.training == 1 and s.round == 5)
            coordinator.train(Training(**SMALL, rounds=6), Schedule())
            for site in attackers:
                coordinator.amend(approved(federation, "revoke", federation.sites[site].identity.public))
            private = Training(**SMALL, rounds=2, epsilon=8)
            result = coordinator.train(private, Schedule())
        STORED.mkdir(exist_ok=True)
        shutil.copyfile(Path(folder, "ledger.sqlite"), STORED / "ledger.sqlite")
        save_model(result.plan.model(result.state.weights), STORED / "model.safetensors")


if __name__ == "__main__":
    main()
