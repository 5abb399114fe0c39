"""Tables of named parts, which installed packages add to through the entry-point groups `fedids.<kind>`."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from fedids.core.errors import FedidsError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Part = TypeVar("Part")


class NotInstalled(FedidsError, KeyError, ValueError):
    """Neither fedids nor an installed package has a part of this kind and name.

    It is a KeyError for the mapping's sake, and a ValueError so that a setting's validator reports it.
    """

    def __init__(self, registry: "Registry[Part]", name: str) -> None:
        super().__init__(
            f"there is no {registry.kind} {name!r}; choose from {', '.join(registry)}, "
            "or install the package that adds it"
        )
        self.kind, self.name = registry.kind, name

    __str__ = Exception.__str__  # a KeyError's would quote the message


class Registry(Mapping[str, Part]):
    """Maps names to the built-in parts of one kind, and to the parts that installed packages add.

    A plug-in cannot replace a built-in part. It is imported only when it is looked up, so a broken one harms
    only those who use it.
    """

    def __init__(self, kind: str, built_in: Mapping[str, Part]) -> None:
        self.kind, self.built_in = kind, dict(built_in)
        self._added: dict[str, Part] = {}

    def __setitem__(self, name: str, part: Part) -> None:
        """Add a part for this process alone, as a script does that is not a package."""
        if name in self.built_in:
            raise FedidsError(f"fedids has a {self.kind} named {name!r} already; choose another name")
        self._added[name] = part

    def __getitem__(self, name: str) -> Part:
        if name in self.built_in:
            return self.built_in[name]
        if name not in self._added:
            self._added[name] = self._load(name)
        return self._added[name]

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._added or name in self._installed

    def __iter__(self) -> Iterator[str]:
        yield from self.built_in
        yield from sorted({*self._added, *self._installed} - self.built_in.keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @cached_property
    def _installed(self) -> dict[str, list["EntryPoint"]]:
        from importlib.metadata import entry_points

        found: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group=f"fedids.{self.kind}"):
            found.setdefault(point.name, []).append(point)
        return found

    def _load(self, name: str) -> Part:
        if name not in self._installed:
            raise NotInstalled(self, name)
        point, *rivals = self._installed[name]
        if rivals:
            both = f"{point.module} and {rivals[0].module}"
            raise FedidsError(f"{both} both add the {self.kind} {name!r}; uninstall one of them")
        try:
            part: Part = point.load()
        except Exception as error:
            raise FedidsError(
                f"the {self.kind} {name!r} cannot be loaded from {point.value}: {error!r}. "
                "Repair or uninstall its package."
            ) from error
        return part
