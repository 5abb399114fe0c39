"""Saves and loads the model file, which is one safetensors file whose metadata describes the model."""

import json
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedids.core.errors import FedidsError
from fedids.core.plugins import NotInstalled
from fedids.core.storage import check_format_version, write_file
from fedids.features.inputs import Feature
from fedids.features.scaling import Scaling
from fedids.models.ensemble import Ensemble
from fedids.models.model import Model
from fedids.models.networks import Architecture
from fedids.models.trees import Trees

# Version 2 added trees, and 3 ensembles. A model is written in the earliest version that can hold it.
FORMAT_VERSION = 3


def save_model(model: Model, path: Path | str) -> None:
    header = {"format_version": _earliest_version(model), "sha256": model.hash, **model.description()}
    # There is one key, because safetensors writes several in a random order, and equal models should
    # be equal files.
    write_file(Path(path), save(model.tensors(), {"fedids": json.dumps(header, sort_keys=True)}))


def _earliest_version(model: Model) -> int:
    if model.ensemble:
        return 3
    return 2 if model.trees else 1


def load_model(path: Path | str) -> Model:
    if not Path(path).is_file():
        cause = "is a folder; name the model.safetensors in it" if Path(path).is_dir() else "does not exist"
        raise FedidsError(f"the model file {path} {cause}")
    try:
        return _read(path)
    except NotInstalled as error:
        error.args = (f"{path}: {error}",)
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FedidsError(f"{path} is damaged, or is not a fedids model ({error})") from error


def _read(path: Path | str) -> Model:
    with safe_open(path, "numpy") as file:
        if "fedids" not in (file.metadata() or {}):
            raise ValueError("it has no fedids header")
        header = json.loads(file.metadata()["fedids"])
        check_format_version(path, header["format_version"], FORMAT_VERSION)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): a for name, a in tensors.items() if name.startswith(prefix)}

    described = header["architecture"]
    architecture = Architecture(**{**described, "hidden": tuple(described["hidden"])})
    model = Model(
        features=tuple(Feature(**{**f, "values": tuple(f["values"])}) for f in header["features"]),
        sensors=tuple(map(tuple, header["sensors"])),
        classes=tuple(header["classes"]),
        labels=header["labels"],
        architecture=architecture,
        scaling=Scaling(**group("scaling.")),
        weights=architecture.flatten(tensors),
        notes=header["notes"],
        extras=group("extras."),
        trees=tuple(map(Trees.from_tensors, takewhile(len, (group(f"trees.{stage}.") for stage in count())))),
        ensemble=Ensemble(**group("ensemble.")) if group("ensemble.") else None,
    )
    if model.hash != header["sha256"]:
        raise ValueError("its content does not match its checksum")
    if not np.isfinite(model.weights).all():
        raise ValueError("some weights are not numbers")
    if not all(trees.fits(len(model.scaling.shift), len(model.classes)) for trees in model.trees):
        raise ValueError("its trees do not fit its network")
    if model.ensemble and not model.ensemble.fits(architecture.size):
        raise ValueError("its candidates do not fit its network")
    return model
