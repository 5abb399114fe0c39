"""The settings of a simulated run, and their TOML file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from fedids.core.errors import FedidsError
from fedids.core.plugins import NotInstalled
from fedids.core.records import Name, Record
from fedids.core.settings import check_settings, no_such_setting, read_toml, setting_keys
from fedids.flows import ReadOptions
from fedids.learning.settings import Training
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts.weights import MOST_SITES_A_ROUND
from fedids.simulation.attackers import AttackSettings
from fedids.simulation.partitions import PARTITIONS

FORMAT_VERSION = 1
# These settings are tables whose keys the user chooses.
_FREE_TABLES = ("site", "slow", "cut_off", "trigger", "algorithm_options", "defence_options")

Paths = Annotated[tuple[Path, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | Path) else v)]

Strings = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Data(Record):
    """Either `site` gives each site its own files, or `pool` is dealt out to `sites` of them."""

    site: dict[Name, Paths] = Field(default_factory=dict)
    pool: Paths = ()
    sites: int = Field(default=10, ge=1, le=100_000)
    partition: str = "iid"
    alpha: float = Field(default=0.5, gt=0)
    test: Paths = ()
    test_share: float = Field(default=0.2, ge=0, le=0.9)
    most_rows: int | None = Field(default=None, ge=100)
    label_column: str | None = None
    label_file: Paths | None = None
    alert_labels: bool = False
    self_labels: bool | None = None  # If this is unset, a site labels itself if it has no label at all.
    home: Strings = ()
    timezone: str = "UTC"
    day_first: bool | None = None
    mapping: Path | None = None

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(
            self.label_column,
            self.label_file,
            self.alert_labels,
            self.timezone,
            self.day_first,
            mapping=self.mapping,
        )

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.partition not in PARTITIONS:
            raise NotInstalled(PARTITIONS, self.partition)
        if self.site and self.pool:
            raise ValueError("give each site its own files with --site, or deal --data out; not both")
        if self.site and (self.sites, self.partition) != (Data.model_fields["sites"].default, "iid"):
            raise ValueError("--sites and --partition deal --data out, and do not apply to --site")
        return self


class Simulation(Record):
    """Simulates what a deployment gets from its machines.

    A site trains in 1 virtual second, unless it is `slow`.
    """

    keepers: int = Field(default=3, ge=3, le=16)
    failure: float = Field(default=0.0, ge=0, lt=1)
    slow: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    absent: tuple[str, ...] = ()
    cut_off: dict[str, tuple[PositiveInt, PositiveInt]] = Field(default_factory=dict)
    """This maps a site or region to the first and last round in which it cannot be reached."""
    regions: int | None = Field(default=None, ge=2, le=200)
    processes: int | None = Field(default=None, ge=1, le=256)
    """If this is unset, a run of 1,000 sites or more has a process for each core."""
    attacking_regions: int = Field(default=0, ge=0)
    """All the sites of this many regions attack, in place of `attack.attackers` sites."""
    keep_keys: bool = False
    """Unless this is set, a run that has ended holds no secret, and can be passed around."""


class Config(Record):
    format_version: int = FORMAT_VERSION
    seed: int = Field(default=0, ge=0, lt=2**63)
    baselines: bool = True
    synthetic: bool = False
    start_from: Path | None = None
    data: Data = Data()
    training: Training = Training.model_validate({})
    rules: Rules = Rules()
    schedule: Schedule = Schedule()
    simulation: Simulation = Simulation()
    attack: AttackSettings = AttackSettings()

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        regions, attacking = self.simulation.regions, self.simulation.attacking_regions
        if self.rules.regions:
            raise ValueError("rules.regions is for a deployment; simulate regions with --regions N")
        if attacking and not (self.attack.name and attacking <= (regions or 0)):
            raise ValueError("attacking_regions needs an --attack, and at least as many --regions")
        if (self.simulation.processes or 1) > 1 and (not regions or self.attack.name):
            raise ValueError("several processes need --regions, and a run without --attack")
        if not regions and self.data.sites > MOST_SITES_A_ROUND:
            raise ValueError(f"more than {MOST_SITES_A_ROUND} sites need --regions")
        return self

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def make_config(file: Path | None = None, changes: Mapping[str, Any] | None = None) -> Config:
    """Return the file's settings with `changes` on top.

    A key is `section.name`, or just a name that is unique.

    Paths become absolute: the file's are relative to its folder, and the others to the working folder.
    """
    advice = "Data files go after --data or --site."
    settings = _with_absolute_paths(read_toml(file, Config, advice), file.parent) if file else {}
    for key, value in (changes or {}).items():
        *sections, name = _full_key(key).split(".")
        table = settings
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise FedidsError(f"{section} must be a table of settings, so that {key} can be set")
        table[name] = value
    return check_settings(_with_absolute_paths(settings, Path()), Config, file)


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise FedidsError(f"--set takes KEY=VALUE, such as batch_size=64, and got {text!r}")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def parse_values(text: str) -> tuple[str, list[Any]]:
    """Parse KEY=VALUE,VALUE..., where a value may itself be a TOML list."""
    key, equals, values = text.partition("=")
    if not equals or not values.strip():
        raise FedidsError(f"--grid takes KEY=VALUE,VALUE, such as strategy=scaffold,fedavg, and got {text!r}")
    key, listed = parse_setting(f"{key}=[{values}]")
    if isinstance(listed, list):
        return key, listed
    return key, [parse_setting(f"{key}={value}")[1] for value in values.split(",")]


def _with_absolute_paths(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    def absolute(value: Any) -> Any:
        if isinstance(value, str | Path):
            return value if str(value) == "-" else (folder / Path(value).expanduser()).absolute()
        if isinstance(value, Mapping):
            return {name: absolute(paths) for name, paths in value.items()}
        return [absolute(path) for path in value] if isinstance(value, list | tuple) else value

    for table, names in (
        (settings, ["start_from"]),
        (settings.get("data"), ["site", "pool", "test", "label_file", "mapping"]),
    ):
        if isinstance(table, dict):
            table |= {name: absolute(table[name]) for name in names if name in table}
    return settings


def _full_key(key: str) -> str:
    key = key if "." in key else key.replace("-", "_")
    key = "simulation.regions" if key == "regions" else key
    matches = [full for full in setting_keys(Config) if full == key or full.endswith(f".{key}")]
    if len(matches) > 1 and key not in matches:
        raise FedidsError(f"the setting {key} could be {' or '.join(matches)}; give the whole name")
    if matches:
        return key if key in matches else matches[0]
    table, _, entry = key.rpartition(".")
    if table.rpartition(".")[2] in _FREE_TABLES:
        return f"{_full_key(table)}.{entry}"
    raise FedidsError(no_such_setting(key, Config))
