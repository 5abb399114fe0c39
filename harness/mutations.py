"""Breaks each headline feature on purpose, and checks that a test then fails.

    python -m harness.mutations [WORD...]

Each mutation makes one function return at once, in a copy of the source. Words choose among the features.
The copy has to compile whatever loops were changed, so the whole run takes about ten minutes.
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_TESTS_FAILED = 1  # pytest's exit status


@dataclass(frozen=True)
class Mutation:
    """`function` in `file` is made to return `result`, and one of `tests` must then fail."""

    feature: str
    file: str
    function: str
    result: str
    tests: str

    def apply(self, source: str) -> str:
        tree = ast.parse(source)
        (function,) = (
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef) and node.name == self.function
        )
        function.body = ast.parse(f"return {self.result}").body
        return ast.unparse(tree)


MUTATIONS = (
    Mutation(
        "recent malware is named by what is known of its peer",
        "detection/detectors/behaviours/callbacks/rhythm.py",
        "peer_parts",
        "0",
        "detection/test_modern.py",
    ),
    Mutation(
        "older bots are named by their beacons",
        "detection/detectors/behaviours/callbacks/beacon.py",
        "observe",
        "None",
        "detection/test_captures.py",
    ),
    Mutation(
        "a router's records are joined into connections",
        "flows/connections/__init__.py",
        "add",
        "flows",
        "detection/ingest/test_makers_records.py",
    ),
    Mutation(
        "floods are reported from routers' datagrams",
        "detection/detectors/behaviours/volumetric/metering.py",
        "observe",
        "len(batch)",
        "listening/test_detect.py::test_floods_are_reported_while_they_last_and_a_download_is_not",
    ),
    Mutation(
        "a shared model names a known bot at another site",
        "detection/detectors/behaviours/callbacks/recognised_calls.py",
        "observe",
        "None",
        "detection/model/test_small_federation.py::test_it_recognises_the_same_family_on_another_machine",
    ),
    Mutation(
        "sites object to a poisoned model",
        "learning/judgement.py",
        "_objection",
        "''",
        "simulation/test_blind.py",
    ),
    Mutation(
        "keepers bound the size of an update",
        "secagg/sizes.py",
        "within",
        "[True] * len(bounds)",
        "secagg/test_sizes.py",
    ),
    Mutation(
        "masks hide each update",
        "secagg/masks.py",
        "expand",
        "np.zeros(length, np.uint64)",
        "federation/test_secrecy.py",
    ),
    Mutation(
        "trees personalise the shared model",
        "learning/personalisation/site_trees.py",
        "_worth_keeping",
        "None",
        "learning/personalisation/test_site_trees.py",
    ),
    Mutation(
        "control variates correct the drift of sites with one family each",
        "learning/algorithms/scaffold.py",
        "_own_control",
        "Variates(**site.state.carried).control",
        "learning/algorithms/test_algorithms.py::test_control_variates_keep_unlike_sites_from_drifting_apart",
    ),
    Mutation(
        "private training adds its noise",
        "learning/privacy/noise.py",
        "gaussian",
        "np.zeros(count)",
        "learning/privacy/test_privacy.py::test_the_noise_in_an_update_has_the_accounted_variance",
    ),
    Mutation(
        "the audit reruns the contracts",
        "ledger/contracts/dispatch.py",
        "replay",
        "follow(chain, block)",
        "ledger/test_stored_ledger.py::test_the_example_notices_a_check_that_has_changed",
    ),
    Mutation(
        "the detector's compiled loops are kept for the next run",
        "core/compiled.py",
        "save_overload",
        "None",
        "core/test_compiled.py",
    ),
)


def first_failure(mutation: Mutation, folder: Path) -> str | None:
    """Run the tests on a mutated copy of the source in `folder`, and name the first that fails."""
    path = folder / "fedids" / mutation.file
    source = path.read_text()
    path.write_text(mutation.apply(source))
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", f"tests/{mutation.tests}"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True
    )
    path.write_text(source)
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED ")]
    return failures[0].split()[1] if done.returncode == _TESTS_FAILED and failures else None


def main() -> None:
    chosen = [one for one in MUTATIONS if all(word in one.feature for word in sys.argv[1:])]
    unnoticed = 0
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "src/fedids", Path(folder, "fedids"), ignore=shutil.ignore_patterns("*.pyc"))
        for mutation in chosen:
            failure = first_failure(mutation, Path(folder))
            unnoticed += failure is None
            print(f"{mutation.feature}: {failure or 'NO TEST FAILED'}", flush=True)
    sys.exit(1 if unnoticed or not chosen else 0)


if __name__ == "__main__":
    main()
