import re

import pytest

from fedids.core.errors import FedidsError
from fedids.core.settings import setting_keys
from fedids.simulation.config import Config, make_config, parse_setting
from tests.paths import ROOT


def test_a_resolved_config_reads_back_equal(tmp_path):
    config = make_config(
        None, {"data.site": {"a.b": "x.csv"}, "epsilon": 2, "slow.north": 3, "strategy": "fedprox"}
    )
    (tmp_path / "config.toml").write_text(config.to_toml())
    assert make_config(tmp_path / "config.toml") == config


def test_options_beat_the_file_and_its_paths_are_its_own(tmp_path):
    (tmp_path / "c.toml").write_bytes(b'\xef\xbb\xbf[data]\r\npool = "a.csv"\r\n[training]\r\nrounds = 3\r\n')
    config = make_config(
        tmp_path / "c.toml", dict(map(parse_setting, ["rounds=4", "labels=own", "hidden=[8, 4]"]))
    )
    assert config.data.pool == (tmp_path / "a.csv",)
    assert (config.training.rounds, config.training.labels, config.training.hidden) == (4, "own", (8, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nround = 3", "no setting training.round; did you mean training.rounds"),
        ("rounds = 3", "did you mean training.rounds"),
        ("[training]\nrounds = 0", "training.rounds is 0"),
        ("[training]\nlearning_rate = nan", "training.learning_rate is nan"),
        ("[rules]\ndefence = 'krum'", "needs --no-secure"),
        ("[data.site]\n'../up' = 'x'", "cannot be a name"),
        ("training = 3", "training is 3"),
        ("format_version = 2", "Upgrade fedids"),
        ("a,b\n1,2", "not a TOML file"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(FedidsError, match=rf"c\.toml.*{re.escape(message)}"):
        make_config(tmp_path / "c.toml")


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text()
    keys = [key for key in setting_keys(Config) if ".screening." not in key]
    assert [key for key in keys if f"`{key.rpartition('.')[2]}`" not in manual] == []
