"""The commands `fedids backup`, `restore` and `doctor`."""

import json
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.reading import DayFirst, Exporter, MappingFile, Timezone
from fedids.cli.state import AsJson, say
from fedids.core.errors import FedidsError
from fedids.core.text import counted, printable
from fedids.core.times import in_words

Folder = Annotated[
    Path,
    typer.Argument(metavar="DIR", help="A party's or an organisation's folder, or a detector's --state."),
]


def doctor(
    folder: Folder,
    logs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LOG]...",
            help="The logs or ports that a detector is to read. A site's own are in its settings.",
        ),
    ] = None,
    exporter: Exporter = None,
    as_json: AsJson = False,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
    mapping: MappingFile = None,
) -> None:
    """Check a set-up, and say what is wrong and what to do. Exits with 1 if there is a problem."""
    from fedids.deployment.upkeep.doctor import examine
    from fedids.flows import ReadOptions

    results = examine(
        folder,
        logs or (),
        ReadOptions(timezone=timezone, day_first=day_first, mapping=mapping),
        exporter or (),
    )
    problems = sum(result.level == "problem" for result in results)
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    else:
        for held, found in groupby(results, lambda result: result.folder):
            print(printable(held))
            for result in found:
                level = result.level.upper() if result.level == "problem" else result.level
                print(f"  {level:<9}{result.check:<14}{printable(' '.join(result.text.splitlines()))}")
        notes = sum(result.level == "note" for result in results)
        if problems:
            print(f"{counted(problems, 'problem')} found.")
        else:
            print(f"No problem found, and {counted(notes, 'note')} to read." if notes else "All is well.")
    raise typer.Exit(1 if problems else 0)


def backup(
    folder: Folder,
    archive: Annotated[Path, typer.Argument(metavar="FILE", help="A new .tar.gz, or - for standard output.")],
) -> None:
    """Copy a folder into one file, private keys included. What is in it may be running."""
    from fedids.deployment.upkeep.backup import back_up, write_backup

    if str(archive) != "-":
        left_out = back_up(folder, archive)
        say(f"Wrote {archive}, which only its owner can read. Keep it as secret as the folder.")
    elif sys.stdout.isatty():
        raise FedidsError("a backup is not written to a terminal. Name a file, or pipe it to a program.")
    else:
        left_out = write_backup(folder, sys.stdout.buffer)
    for link in left_out:
        say(f"Left out {link}, a link that leads out of its folder. Make it again after a restore.")


def restore(
    archive: Annotated[Path, typer.Argument(metavar="FILE", help="A backup, or - for standard input.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Unpack a backup. A restored party catches up by itself when it is started."""
    from fedids.deployment.upkeep import restore as restoring

    if str(archive) == "-":
        restored = restoring.restore(sys.stdin.buffer, folder, "standard input")
    else:
        with archive.open("rb") as stream:
            restored = restoring.restore(stream, folder, str(archive))
    say(f"Restored {folder} as it was at {in_words(restored.made)}.")
    for place, names in restored.users.items():
        if names:
            say(
                f"The passwords of {', '.join(names)} no longer work, since they may have been revoked after "
                f"the backup. For each who should have access, check the role and run: "
                f"fedids users reset {place} NAME"
            )
    for place, names in restored.invited.items():
        if names:
            say(
                f"The invitations of {', '.join(names)} are cancelled. For each that has not joined since, "
                f"run: fedids federation invite {place} ORGANISATION"
            )
    say(f"Stop the original for good, with any `fedids up` that runs it. Then run: fedids doctor {folder}")
