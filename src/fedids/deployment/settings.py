"""The settings of a deployment: one TOML file describes the federation, and each party's folder has its own.

docs/deployment.md explains every setting.
"""

import socket
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    model_validator,
)

from fedids.core.errors import FedidsError
from fedids.core.records import Record, require
from fedids.core.settings import check_settings
from fedids.federation.policy import Policy
from fedids.federation.transports.flare import Address
from fedids.intelligence.exchange.sharing import Sharing
from fedids.learning.privacy.bounds import FEWEST_ROWS
from fedids.learning.settings import Training
from fedids.ledger.charter import SECURE_COHORT, Rules, Schedule, Terms
from fedids.listening.ports import Exporters, ports_in

FORMAT_VERSION = 1
EVERY_INTERFACE = "0.0.0.0"

_NO_EPSILON = (
    "epsilon has no default. Write a number, such as `epsilon = 3.0`, for differential privacy, "
    'or `epsilon = "off"` to train without it'
)


def check_name(name: str) -> str:
    # FLARE reads a dot as a path, and a name must be safe as a folder's.
    if not (name.isascii() and name[:1].isalnum() and name.replace("-", "").isalnum() and len(name) <= 63):
        raise ValueError(f"{name!r} cannot be a name; use up to 63 letters, digits and dashes")
    if name.lower() in ("server", "coordinator"):
        raise ValueError(f"the name {name!r} is taken; choose another")
    return name


def _read_epsilon(given: object) -> object:
    if isinstance(given, bool) or (isinstance(given, str) and given.lower() != "off"):
        raise ValueError('write a number without quotes, or "off"')
    return None if isinstance(given, str) else given


PartyName = Annotated[str, AfterValidator(check_name)]
Epsilon = Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_read_epsilon)]
Positive = Annotated[float, Field(gt=0)]
HostPort = Annotated[Address, BeforeValidator(lambda text: Address.parse(str(text)))]


def _has_epsilon(given: Any) -> Any:
    if isinstance(given, dict) and "epsilon" not in given:
        raise ValueError(_NO_EPSILON)
    return given


class Timing(Record):
    every_hours: Positive | None = None
    """A training begins this long after the last one ended. If this is unset, it begins only on request."""
    start_seconds: Positive = 3600
    """A training that could start waits this long for missing sites."""
    grace_seconds: Positive = 120
    """A round waits this long for a site that has just dropped out."""
    answer_seconds: Positive = 900
    """The coordinator waits this long for any answer but an update, which has the schedule's deadline."""
    check_seconds: Positive = 30
    """The coordinator does its housekeeping this often."""
    sightings_seconds: Positive = 300
    """Sightings and indicators are exchanged this often."""


class Console(Record):
    """How `fedids up` runs this party's console."""

    enabled: bool | None = None
    """If this is unset, a site and the coordinator have a console, and a keeper has none."""
    port: int = Field(default=0, ge=0, le=65_535)
    url: str | None = None


class Organisation(Record):
    """What one organisation holds. It has one keeper at most, since two could read every update."""

    coordinator: bool = False
    keeper: PartyName | None = None
    site: PartyName | None = None

    @property
    def parties(self) -> dict[Literal["site", "keeper"], str]:
        """The names by role. The site comes first, so that the keepers from before the handover
        approve it.
        """
        held: dict[Literal["site", "keeper"], str | None] = {"site": self.site, "keeper": self.keeper}
        return {role: name for role, name in held.items() if name}

    def __str__(self) -> str:
        return " and ".join(f"{role} {name}" for role, name in self.parties.items())


class _Organisations(Record):
    organisations: dict[PartyName, Organisation]


class FederationSettings(Record):
    """The file that `federation init` reads, which becomes the coordinator's own settings."""

    format_version: int = FORMAT_VERSION
    address: HostPort
    listen: HostPort | None = None
    organisations: dict[PartyName, Organisation] = Field(default_factory=dict)
    keepers: tuple[PartyName, ...] = Field(min_length=3, max_length=16)
    sites: tuple[PartyName, ...] = Field(min_length=1)
    epsilon: Epsilon
    seed: int | None = Field(default=None, ge=0)
    from_scratch: bool = False
    """Unless this is true, a training goes on from the last one's model."""
    parent: str | None = None
    """In a region, this is the path from the coordinator's folder to the uplink's."""
    training: Training
    schedule: Schedule
    rules: Rules = Rules()
    timing: Timing = Timing()
    console: Console = Console()

    @property
    def binding(self) -> Address:
        """Where the coordinator listens. A file that has no `organisations` means every interface."""
        if self.listen or self.address.is_loopback:
            return self.listen or self.address
        if not self.organisations:
            return Address(EVERY_INTERFACE, self.address.port)
        advice = (
            f'Write `listen = "ADDRESS"` in coordinator.toml, or "{EVERY_INTERFACE}" for every interface.'
        )
        try:
            found = Address(socket.gethostbyname(self.address.host), self.address.port)
        except (OSError, UnicodeError):
            raise FedidsError(f"the name {self.address.host} is unknown here. {advice}") from None
        if found.is_loopback:  # as /etc/hosts often has a machine's own name
            raise FedidsError(
                f"here {self.address.host} is {found.host}, which nobody else reaches. {advice}"
            )
        return found

    @property
    def terms(self) -> Terms:
        return Terms(training=self.training, schedule=self.schedule)

    @model_validator(mode="before")
    @classmethod
    def _listen_on_the_same_port(cls, given: dict[str, Any]) -> dict[str, Any]:
        if ":" in str(given.get("listen", ":")):
            return given
        return given | {"listen": f"{given['listen']}:{str(given.get('address')).rpartition(':')[2]}"}

    @model_validator(mode="before")
    @classmethod
    def _list_the_parties(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "organisations" not in given:
            return given
        if given.keys() & {"keepers", "sites"}:
            raise ValueError("name the keepers and sites under [organisations], or in lists, but not in both")
        try:
            held = check_settings({"organisations": given["organisations"]}, _Organisations).organisations
        except FedidsError as error:
            raise ValueError(str(error)) from None
        if sum(one.coordinator for one in held.values()) != 1:
            raise ValueError("write `coordinator = true` for exactly one of the organisations")
        if idle := [name for name, one in held.items() if not (one.coordinator or one.parties)]:
            raise ValueError(f"{idle[0]} holds nothing; give it a keeper or a site")
        keepers, sites = [one.keeper for one in held.values()], [one.site for one in held.values()]
        return given | {"keepers": list(filter(None, keepers)), "sites": list(filter(None, sites))}

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        training, schedule = given.get("training", {}), given.get("schedule", {})
        if not isinstance(training, dict) or not isinstance(schedule, dict):
            return given
        if "epsilon" in training:
            raise ValueError("write epsilon at the top of the file, not under [training]")
        epsilon = _has_epsilon(given)["epsilon"]
        private = {"epsilon": epsilon} if isinstance(epsilon, int | float) else {}
        # Without a deadline, one frozen site would stop the federation.
        seconds, timing = 300 if "parent" in given else 900, given.get("timing", {})
        if "parent" in given and isinstance(timing, dict):  # the parent must outwait the region
            given = given | {"timing": {"answer_seconds": seconds} | timing}
        return given | {"training": training | private, "schedule": {"deadline": seconds} | schedule}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        names = [name.lower() for name in (*self.keepers, *self.sites)]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"two parties are named {twice[0]}; rename one")
        if len(self.sites) < self.rules.cohort:
            raise ValueError(
                f"a round needs {self.rules.cohort} sites. With fewer than {SECURE_COHORT}, the sum gives a "
                "site's update away: add sites, or write `secure = false` under [rules]"
            )
        try:
            self.schedule.check(self.rules, self.training)
            if self.parent is not None:
                self.schedule.check_in_region()
                require(not self.timing.every_hours, "a region trains when its parent does; drop every_hours")
        except FedidsError as error:
            raise ValueError(str(error)) from None
        return self


class KeeperSettings(Record):
    format_version: int = FORMAT_VERSION
    name: PartyName
    address: HostPort
    console: Console = Console()


class DataSettings(Record):
    """The logs that a site trains on.

    `paths` are files, folders or patterns, relative to the site's folder.
    """

    paths: tuple[str, ...] = Field(min_length=1)
    days: Positive | None = None
    most_rows: int | None = Field(default=None, ge=100)
    label_column: str | None = None
    label_file: str | tuple[str, ...] | None = None
    alert_labels: bool = False
    self_labels: bool = False
    """This is off unless it is written, since a site without labels may count on only receiving models."""
    home: tuple[str, ...] = ()
    timezone: str = "UTC"
    day_first: bool | None = None
    mapping: str | None = None


class Privacy(Record):
    """The least protection that a site accepts. See `federation.policy.Policy`."""

    epsilon: Epsilon
    delta: Positive = 1e-5
    secure: bool = True
    defence: bool = True
    smallest_cohort: int = Field(default=SECURE_COHORT, ge=1)
    fewest_rows: int = Field(default=FEWEST_ROWS, ge=FEWEST_ROWS)
    trainings_per_day: int = Field(default=6, ge=1)
    investigations: bool = False
    """This is off by default, because an investigation tells the members what this site taught."""
    accepted_defence: Literal["blind"] | None = None
    """An upgrade may put this defence in place of the charter's."""

    def policy(self) -> Policy:
        return Policy(**self.model_dump(), outside_models=False)


class Models(Record):
    recent: tuple[str, ...] = ()
    """A new model is compared and calibrated on these logs. The default is the training data."""
    recent_days: Positive = 7
    incidents_per_day: Positive | None = None
    promote: Literal["manually", "if-no-worse", "always"] = "manually"
    new_hosts: NonNegativeInt = 0
    """A model that names up to this many unconfirmed new hosts in shadow still counts as no worse."""


class Detector(Record):
    """How `fedids up` runs this site's detector."""

    enabled: bool = True
    paths: tuple[str, ...] = ()
    """These are logs, or ports such as netflow://HOST:2055. The default is the training data."""
    exporters: tuple[str, ...] = ()
    """Each of these is passed as `fedids detect --exporter`."""
    to: str = "alerts.jsonl"
    settings: str | None = None
    """This file is passed as `fedids detect --settings`."""
    options: tuple[str, ...] = ()
    """These further words are passed to `fedids detect`."""

    @model_validator(mode="after")
    def _check_the_ports(self) -> Self:
        try:
            ports_in(self.paths, Exporters(self.exporters))
        except FedidsError as error:
            raise ValueError(str(error)) from None
        return self


class MemberSettings(KeeperSettings):
    keepers: dict[str, str] = Field(default_factory=dict)
    """The site trusts the keepers with these names and fingerprints."""


class UplinkSettings(MemberSettings):
    """The settings of an uplink, through which a region takes part in its parent federation.

    It has no logs.
    """

    region: Literal[True]


class SiteSettings(MemberSettings):
    data: DataSettings
    privacy: Annotated[Privacy, BeforeValidator(_has_epsilon)] = Field({}, validate_default=True)
    models: Models = Models()
    detector: Detector = Detector()
    intelligence: Sharing = Sharing()
