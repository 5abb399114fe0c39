"""What must hold of the folders that a federation's processes leave, whatever happened to them."""

import json
from unittest import mock

import numpy as np

from fedids.core.records import split
from fedids.deployment.joining import membership
from fedids.federation.history import read_rounds
from fedids.learning.learner_state import LearnerState
from fedids.learning.plan.site_data import SiteData
from fedids.ledger import audit
from fedids.models.file import load_model
from fedids.secagg import ring
from fedids.secagg.identity import Identity
from fedids.simulation.config import make_config
from fedids.simulation.simulate import simulate
from harness.cluster import KEEPERS


def edit(path, *replacements):
    text = path.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def change_settings(folder):
    proposal = membership.propose_settings(folder / "coordinator")
    approvals = [membership.approve_settings(folder / keeper, proposal)[1] for keeper in KEEPERS]
    membership.adopt_settings(folder / "coordinator", approvals)


def assert_model_is_simulates(folder, path, logs, seed, training, out, homes=None):
    """Given the secrets that the sites in `folder`, or in their `homes`, draw their batches from."""
    settings = {
        "seed": seed,
        "baselines": False,
        "data.test_share": 0,
        "data.site": logs,
        "personalisation": "off",
    }

    def with_secret_seed(name, table, _):
        return SiteData(name, table, Identity.load(homes[name] if homes else folder / name).seed)

    with mock.patch("fedids.simulation.scenario.SiteData", with_secret_seed):
        simulated, deployed = simulate(make_config(None, settings | training), out).model, load_model(path)
    assert (deployed.features, deployed.classes) == (simulated.features, simulated.classes)
    difference = np.abs(deployed.weights - simulated.weights).max()
    print(f"largest difference from simulate's weights: {difference}")
    assert difference <= ring.STEP


def assert_rounds_count_once(folder, rounds_by_training):
    audits = [
        audit.verify(folder / name, against=folder / "coordinator") for name in ("coordinator", *KEEPERS)
    ]
    assert len({found.note for found in audits}) == 1
    assert audits[0].model_block is not None
    recorded = [
        (record.training, record.round) for record in read_rounds(folder / "coordinator/ledger.sqlite")
    ]
    assert recorded == [(t, r) for t, rounds in rounds_by_training.items() for r in range(1, rounds + 1)]


def assert_budget_is_recorded(folder, sites, training):
    """Each different update that left a site is in its account, and its account is on the ledger."""
    chain = audit.verify(folder / "core").chain
    settings = chain.run.plan.training
    assert chain.training == training
    for site in sites:
        lines = [json.loads(line) for line in (folder / site / "audit.jsonl").read_text().splitlines()]
        began = max(at for at, line in enumerate(lines) if line["kind"] == "Offered")
        updates = {line["sha256"] for line in lines[began:] if line["kind"] == "Upload" and line["round"]}
        account = LearnerState.from_bytes(split((folder / site / "site.state").read_bytes())[2]).account
        count, *_moments, trainer = account.releases
        assert (count.steps, trainer.steps) == (1, len(updates) * chain.run.plan.steps_at(site)), site
        assert 0 < account.epsilon(settings.delta) == chain.run.spent[site] <= settings.epsilon, site
