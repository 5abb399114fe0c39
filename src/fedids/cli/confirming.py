"""The options and the error for changes that need confirming with --yes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from fedids.core.errors import FedidsError

Yes = Annotated[
    bool,
    typer.Option("--yes", help="Accept a wide rule, such as one for a network wider than /16."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what it would cover.")]


@contextmanager
def confirming() -> Iterator[None]:
    from fedids.detection.incidents.triage.suppressions import Unconfirmed

    try:
        yield
    except Unconfirmed as error:
        raise FedidsError(f"{error}. If you mean that, add --yes.") from None
