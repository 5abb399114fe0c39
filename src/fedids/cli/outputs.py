"""Keeping a command from writing over what it reads."""

from collections.abc import Iterable
from pathlib import Path

from fedids.core.errors import FedidsError


def check_output(option: str, out: Path, inputs: Iterable[Path | None] = ()) -> None:
    from fedids.flows.files.selection import is_read

    if out.is_dir():
        raise FedidsError(f"{option} {out} is a folder. Name a file.")
    if out.is_file() and any(is_read(out, path) for path in inputs if path):
        raise FedidsError(f"{option} {out} is one of the inputs. Name a file that is not read.")
