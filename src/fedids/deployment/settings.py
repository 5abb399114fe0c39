"""The TOML files: one that describes a federation, and one in each party's folder."""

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
    every_hours: Positive | None = None  # from the end of a training to the next; unset, only on request
    start_seconds: Positive = 3600  # how long a training that could start waits for missing sites
    grace_seconds: Positive = 120  # how long a round waits for a site that has just dropped out
    answer_seconds: Positive = 900  # for any answer but an update, which has the schedule's deadline
    check_seconds: Positive = 30  # between the chores of an idle coordinator
    sightings_seconds: Positive = 300  # between exchanges of sightings and indicators


class Console(Record):
    """How `fedids up` runs this party's console."""

    enabled: bool | None = None  # unset, a site and the coordinator have one, and a keeper has none
    port: int = Field(default=0, ge=0, le=65_535)
    url: str | None = None


class Organisation(Record):
    """What one organisation holds. It has one keeper at most, since two could read every update."""

    coordinator: bool = False
    keeper: PartyName | None = None
    site: PartyName | None = None

    @property
    def parties(self) -> dict[Literal["site", "keeper"], str]:
        """The site comes first: the keepers that approve it are those before the new keeper's handover."""
        held: dict[Literal["site", "keeper"], str | None] = {"site": self.site, "keeper": self.keeper}
        return {role: name for role, name in held.items() if name}

    def __str__(self) -> str:
        return " and ".join(f"{role} {name}" for role, name in self.parties.items())


class _Organisations(Record):
    organisations: dict[PartyName, Organisation]


class FederationSettings(Record):
    """What `federation init` reads, and the coordinator's own file."""

    format_version: int = FORMAT_VERSION
    address: HostPort
    listen: HostPort | None = None
    organisations: dict[PartyName, Organisation] = Field(default_factory=dict)
    keepers: tuple[PartyName, ...] = Field(min_length=3, max_length=16)
    sites: tuple[PartyName, ...] = Field(min_length=1)
    epsilon: Epsilon
    seed: int | None = Field(default=None, ge=0)
    from_scratch: bool = False  # otherwise a training goes on from the last one's model
    parent: str | None = None  # a region's seat, as a path from the coordinator's folder
    training: Training
    schedule: Schedule
    rules: Rules = Rules()
    timing: Timing = Timing()
    console: Console = Console()

    @property
    def binding(self) -> Address:
        """Where the coordinator listens. A file without `organisations` has always meant every interface."""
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
    """`paths` are files, folders or patterns, relative to the site's folder."""

    paths: tuple[str, ...] = Field(min_length=1)
    days: Positive | None = None
    most_rows: int | None = Field(default=None, ge=100)
    label_column: str | None = None
    label_file: str | tuple[str, ...] | None = None
    alert_labels: bool = False
    self_labels: bool = False  # off unless written: a site without labels may count on only receiving
    home: tuple[str, ...] = ()
    timezone: str = "UTC"
    day_first: bool | None = None
    mapping: str | None = None


class Privacy(Record):
    epsilon: Epsilon
    delta: Positive = 1e-5
    secure: bool = True
    defence: bool = True
    smallest_cohort: int = Field(default=SECURE_COHORT, ge=1)
    fewest_rows: int = Field(default=FEWEST_ROWS, ge=FEWEST_ROWS)
    trainings_per_day: int = Field(default=6, ge=1)
    investigations: bool = False  # they tell the members what this site taught
    accepted_defence: Literal["blind"] | None = None  # that an upgrade may put in place of the charter's

    def policy(self) -> Policy:
        return Policy(**self.model_dump(), outside_models=False)


class Models(Record):
    recent: tuple[str, ...] = ()  # the logs to compare and calibrate on; unset, the training data
    recent_days: Positive = 7
    incidents_per_day: Positive | None = None
    promote: Literal["manually", "if-no-worse", "always"] = "manually"
    new_hosts: NonNegativeInt = 0  # that a model may name in shadow, unconfirmed, and still be no worse


class Detector(Record):
    """How `fedids up` runs this site's detector."""

    enabled: bool = True
    paths: tuple[str, ...] = ()  # logs, or ports such as netflow://HOST:2055; unset, the training data
    exporters: tuple[str, ...] = ()  # as for `fedids detect --exporter`
    to: str = "alerts.jsonl"
    settings: str | None = None  # a file for `fedids detect --settings`
    options: tuple[str, ...] = ()  # further words for `fedids detect`

    @model_validator(mode="after")
    def _check_the_ports(self) -> Self:
        try:
            ports_in(self.paths, Exporters(self.exporters))
        except FedidsError as error:
            raise ValueError(str(error)) from None
        return self


class MemberSettings(KeeperSettings):
    keepers: dict[str, str] = Field(default_factory=dict)  # the fingerprints of those that the site trusts


class SeatSettings(MemberSettings):
    """The site through which a region takes part in its parent federation. It has no logs of its own."""

    region: Literal[True]


class SiteSettings(MemberSettings):
    data: DataSettings
    privacy: Annotated[Privacy, BeforeValidator(_has_epsilon)] = Field({}, validate_default=True)
    models: Models = Models()
    detector: Detector = Detector()
    intelligence: Sharing = Sharing()
