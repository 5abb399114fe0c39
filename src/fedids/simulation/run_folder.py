"""Claims a run's folder, and checks that it holds the run that is to be resumed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock
from fedids.core.storage import write_file
from fedids.federation.site_state import STATE_FILE
from fedids.secagg.identity import KEY_FILE
from fedids.simulation.config import Config, make_config
from fedids.simulation.scenario import Scenario

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.json"
MODEL_FILE = "model.safetensors"
_ENDED_FILE = "parties/.ended"
_INPUTS_FILE = "parties/.inputs.json"


def check_folder(folder: Path, config: Config, resume: bool) -> None:
    """Refuse a folder that holds anything but the run to resume."""
    if folder.exists() and not folder.is_dir():
        raise FedidsError(f"{folder} is a file. Give --out the name of a folder.")
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not resume:
        raise FedidsError(
            f"{folder} already exists. Choose another --out, or add --resume to go on with its run."
        )
    ours, theirs = (settings.model_dump() for settings in (config, make_config(config_file(folder))))
    for section, value in ours.items():
        if value != theirs[section]:
            names = (
                [f"{section}.{k}" for k in value if value[k] != theirs[section][k]]
                if isinstance(value, dict)
                else []
            )
            raise FedidsError(
                f"the run in {folder} began with another {', '.join(names) or section}. Resume it as it "
                f"was, or train further in a new folder with --from {folder / MODEL_FILE}."
            )


def config_file(folder: Path) -> Path:
    if not (folder / CONFIG_FILE).is_file():
        raise FedidsError(f"{folder} holds no run to resume: it has no {CONFIG_FILE}.")
    return folder / CONFIG_FILE


@contextmanager
def claimed(folder: Path, config: Config, scenario: Scenario) -> Iterator[None]:
    """Record the run's settings and inputs, or check them against the record, and lock the folder."""
    if not (folder / CONFIG_FILE).exists():
        write_file(folder / CONFIG_FILE, config.to_toml().encode())
    with (folder / CONFIG_FILE).open("rb") as lock:
        if not try_lock(lock):
            raise FedidsError(f"another fedids is running in {folder}.")
        if not (folder / _INPUTS_FILE).exists():
            write_file(folder / _INPUTS_FILE, json.dumps(scenario.inputs).encode())
        for then, now in zip(json.loads((folder / _INPUTS_FILE).read_bytes()), scenario.inputs, strict=False):
            if any(then[fact] != now[fact] for fact in ("rows", "raw_bytes", "families")):
                raise FedidsError(f"{', '.join(now['paths'])} has changed since the run in {folder} began.")
        yield


def remove_secrets(folder: Path) -> None:
    """Delete the parties' private keys, and the sites' memory of their own updates."""
    write_file(folder / _ENDED_FILE, b"")
    for name in (KEY_FILE, STATE_FILE):
        for path in folder.glob(f"**/parties/*/{name}"):
            path.unlink()


def has_ended(folder: Path) -> bool:
    return (folder / _ENDED_FILE).exists()
