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
    """The default of `version` is the newest that this release reads. A subclass raises it as it changes."""

    version: int = 1

    def updated(self, **changes: object) -> Self:
        """Give a changed copy. It has the newest version, whose fields it will be written with."""
        return self.model_copy(update={**changes, "version": type(self).model_fields["version"].default})

    def write(self, path: Path) -> Path:
        write_file(path, self.model_dump_json(indent=1).encode())
        return path


def read_versioned(path: Path, kind: type[Kind], advice: str, content: bytes | None = None) -> Kind:
    """`advice` says what to do about damage. `content` is for a record that is only a part of the file."""
    content = path.read_bytes() if content is None else content
    try:
        check_format_version(path, json.loads(content)["version"], kind.model_fields["version"].default)
        return kind.model_validate_json(content)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise FedidsError(f"{path} is damaged, or is another kind of file. {advice}") from None
