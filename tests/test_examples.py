import subprocess
import sys

import pytest

from tests.paths import ROOT
from tests.simulation.test_simulate import frame

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["train_and_score.py", "own_strategy.py"])
def test_an_example_trains_a_model_that_works(name, tmp_path):
    frame().write_csv(tmp_path / "flows.csv")
    command = [sys.executable, ROOT / "examples" / name, "flows.csv", "run"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert float(printed.split()[-1]) > 0.9
