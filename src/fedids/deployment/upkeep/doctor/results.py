"""The results of checks, and running a set of checks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedids.core.errors import FedidsError

# A note is worth knowing, and may be just what the operator wants. A problem says what to do.
Level = Literal["ok", "note", "problem"]
Remarks = Iterator[tuple[Level, str]]
Check = Callable[[], Remarks]


@dataclass(frozen=True)
class Result:
    folder: str
    check: str
    level: Level
    text: str


def run(folder: Path, checks: Mapping[str, Check]) -> list[Result]:
    """Run the checks. An error counts as a problem and does not stop the others.

    Each text is reported once.
    """
    results: dict[str, Result] = {}
    for name, check in checks.items():
        for level, text in _caught(check):
            results.setdefault(text, Result(str(folder), name, level, text))
    return list(results.values())


def _caught(check: Check) -> Remarks:
    try:
        yield from check()
    except FedidsError as error:
        yield "problem", str(error)
    except ModuleNotFoundError as error:
        yield "problem", f"{error.name} is not installed. In the fedids checkout, run: pip install ."
    except FileNotFoundError as error:
        yield "problem", f"{error.filename} is missing. Put it back, or restore a backup."
    except OSError as error:
        yield (
            "problem",
            f"{error.filename or 'a file'}: {error.strerror or error}. Check its owner, mode and disk.",
        )
