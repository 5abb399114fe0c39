"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Paging:
    size: ClassVar[int] = 50

    total: int
    wanted: int

    @property
    def last(self) -> int:
        return max(1, -(-self.total // self.size))

    @property
    def number(self) -> int:
        """The page to show. One past the end becomes the last, since a list shrinks as it is triaged."""
        return max(1, min(self.wanted, self.last))

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def of(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.offset : self.offset + self.size]
