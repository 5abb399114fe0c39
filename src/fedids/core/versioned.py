"""Files that carry a format version. An older one opens, and a newer one is refused by name."""

import json
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from fedids.core.errors import FedidsError
from fedids.core.records import Record
from fedids.core.storage import check_format_version, write_file

Kind = TypeVar("Kind", bound=BaseModel)


class Versioned(Record):
    """A record that is stored as a JSON file with a format version.

    The default of `version` is the newest format that this release reads. A subclass raises that default when
    its fields change.
    """

    version: int = 1

    def updated(self, **changes: object) -> Self:
        """Return a changed copy in the newest format version."""
        return self.model_copy(update={**changes, "version": type(self).model_fields["version"].default})

    def write(self, path: Path) -> Path:
        write_file(path, self.model_dump_json(indent=1).encode())
        return path


def read_versioned(path: Path, kind: type[Kind], advice: str, content: bytes | None = None) -> Kind:
    """Read a versioned JSON file, and refuse one that is damaged or of a newer format.

    `advice` tells the user what to do about damage. Pass `content` if the record is only a part of the file.
    """
    content = path.read_bytes() if content is None else content
    try:
        check_format_version(path, json.loads(content)["version"], kind.model_fields["version"].default)
        return kind.model_validate_json(content)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise FedidsError(f"{path} is damaged, or is another kind of file. {advice}") from None


def read_if_present(
    path: Path, kind: type[Kind], advice: str = "Remove it: another is made when needed."
) -> Kind | None:
    """Read a file as `read_versioned` does, or return None if there is no such file."""
    return read_versioned(path, kind, advice) if path.exists() else None
