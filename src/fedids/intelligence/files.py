"""Records that are kept as files, each with a format version."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedids.core.errors import FedidsError
from fedids.core.records import Record, Refused
from fedids.core.storage import check_format_version

FORMAT_VERSION = 1


class Stored(Record):
    version: int = FORMAT_VERSION


class _AnyVersion(BaseModel):
    version: int


Kind = TypeVar("Kind", bound=Stored)


def load(path: Path, kind: type[Kind]) -> Kind | None:
    if not path.exists():
        return None
    content = path.read_bytes()
    try:
        check_format_version(path, _AnyVersion.model_validate_json(content).version, FORMAT_VERSION)
        return kind.from_bytes(content)
    except (ValidationError, Refused):
        raise FedidsError(f"{path} is damaged. Remove it: another is made when needed.") from None
