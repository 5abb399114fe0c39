"""A site's settings for detection: thresholds, roles, tenants, lists and rules, from one TOML file."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from fedids.core.errors import FedidsError
from fedids.core.records import Name, Record
from fedids.core.settings import check_settings, read_settings
from fedids.core.text import printable
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.settings.rules import Rule
from fedids.detection.settings.values import (
    Addresses,
    Files,
    Names,
    NamesOrAddresses,
    PathPatterns,
    Texts,
    checked_name,
    checked_name_or_network,
    with_known_keys,
)
from fedids.detection.store.database import Store
from fedids.detection.thresholds import Thresholds

__all__ = ["Lists", "Roles", "Rule", "Settings", "Tenant", "settings_from", "settings_in_force"]

_LOG = logging.getLogger("fedids")


class Roles(Record):
    """The hosts that have a role from their first flow on, without earning it."""

    resolver: Addresses = Field((), description="A resolver makes DNS lookups for other hosts.")
    mail_server: Addresses = Field((), description="A mail server delivers mail for other hosts.")
    gateway: Addresses = Field((), description="A gateway has many hosts behind its address, as NAT does.")
    proxy: Addresses = Field((), description="A proxy makes web requests for other hosts.")
    file_sharing: Addresses = Field((), description="Such a host has many peers on high ports.")


class Tenant(Record):
    """A network whose addresses are its own. Without `home` it has the same ranges as the site."""

    sensors: Texts = ()
    paths: PathPatterns = ()
    home: Addresses = ()
    roles: Roles = Roles()

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: object) -> object:
        return with_known_keys(given, cls, "a tenant")


class Lists(Record):
    """What the site knows of peers, beside the lists that come with fedids."""

    well_known: NamesOrAddresses = Field(
        (), description="Calls to these domains, the names under them and these networks are low."
    )
    well_known_files: Files = Field((), description="These files hold more of them, one on each line.")
    shared_platforms: Names = Field(
        (), description="Anybody can get a name under these domains, so each such name is a peer of its own."
    )
    shared_platform_files: Files = Field((), description="These files hold more of them, one on each line.")
    databases: Files = Field(
        (), description="These files in MaxMind's format say whose network a peer is in."
    )

    def knowledge(self) -> Knowledge:
        return Knowledge(
            [*self.well_known, *_entries(self.well_known_files, checked_name_or_network)],
            [*self.shared_platforms, *_entries(self.shared_platform_files, checked_name)],
        )

    def found_in(self, folder: Path) -> Self:
        """Return the same lists, with their files' paths made absolute from this folder."""
        fields = ("well_known_files", "shared_platform_files", "databases")
        paths = {name: tuple(folder / path.expanduser() for path in getattr(self, name)) for name in fields}
        return self.model_copy(update=paths)


class Settings(Record):
    """The content of a settings file. `roles` holds for the hosts that are in no tenant."""

    format_version: int = 1
    thresholds: Thresholds = Thresholds()
    roles: Roles = Roles()
    tenants: dict[Name, Tenant] = Field(default_factory=dict)
    lists: Lists = Lists()
    rules: tuple[Rule, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _has_right_brackets(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(given.get("rules"), dict):
            raise ValueError("each rule begins with [[rules]], in double brackets")
        if isinstance(given, dict) and isinstance(given.get("tenants"), list):
            raise ValueError("each tenant begins with its name, as in [tenants.west]")
        return given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        sensors = (name for tenant in self.tenants.values() for name in set(tenant.sensors))
        paths = (path for tenant in self.tenants.values() for path in set(tenant.paths))
        for what, texts in (
            ("rules have the name", (rule.name for rule in self.rules)),
            ("tenants have the sensor", sensors),
            ("tenants have the path", paths),
        ):
            if twice := [text for text, count in Counter(texts).items() if count > 1]:
                raise ValueError(f"two {what} {twice[0]!r}")
        for rule in self.rules:
            if unknown := [name for name in rule.tenants if name not in self.tenants]:
                raise ValueError(
                    f"the rule {rule.name!r} names the tenant {unknown[0]!r}, which is not declared"
                )
        return self


def settings_from(given: Settings | Path | str) -> Settings:
    """Read a settings file, unless these are settings already. Its paths are relative to its folder."""
    if isinstance(given, Settings):
        settings, folder = given, Path.cwd()
    else:
        settings, folder = read_settings(Path(given), Settings), Path(given).absolute().parent
    return settings.model_copy(update={"lists": settings.lists.found_in(folder)})


def settings_in_force(store: Store, given: Settings | None) -> Settings:
    """Return the given settings, or else those that the state remembers.

    Settings that lack one of the state's tenants are refused, since that is most often a mistake.
    """
    stored = store.note("settings") or {}
    if given is None:
        if stored:
            _LOG.warning("Using the settings that %s remembers.", printable(str(store.folder)))
        try:
            return check_settings(stored, Settings)
        except FedidsError as error:
            raise FedidsError(
                f"the settings that {store.folder} remembers: {error}. Give --settings."
            ) from None
    for name, tenant in stored.get("tenants", {}).items():
        if name not in given.tenants and (tenant.get("sensors") or tenant.get("paths")):
            raise FedidsError(
                f"{store.folder} has the tenant {name}, which these settings lack, so its hosts would be "
                "mixed with others. Declare it again. "
                f"If it has gone, leave an empty [tenants.{name}] for one run."
            )
    return given


def _entries(files: tuple[Path, ...], checked: Callable[[str], str]) -> Iterator[str]:
    for path in files:
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not text in UTF-8"
            raise FedidsError(f"cannot read the list {path}, which the settings name: {cause}") from None
        for number, line in enumerate(lines, 1):
            if entry := line.partition("#")[0].strip():
                try:
                    yield checked(entry)
                except ValueError as error:
                    raise FedidsError(f"{path}, line {number}: {str(error)[:400]}") from None
