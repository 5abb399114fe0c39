"""The exchange's files, each of which is made again when it is missing."""

from pathlib import Path

from fedids.core.versioned import Kind, read_versioned


def load(path: Path, kind: type[Kind]) -> Kind | None:
    return read_versioned(path, kind, "Remove it: another is made when needed.") if path.exists() else None
