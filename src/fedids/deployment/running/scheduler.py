"""When the next training is due: the first at once, later ones on the schedule or on request."""

import time
from contextlib import closing
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.versioned import Versioned, read_versioned
from fedids.deployment.folders import require_role
from fedids.deployment.joining.enrolment import GENESIS_FILE, genesis_of
from fedids.ledger.entries import Head
from fedids.ledger.ledger import Ledger
from fedids.ledger.store import LEDGER_FILE, BlockStore

_REQUEST_FILE = "wanted.json"


class TrainingRequest(Versioned):
    """It names the training, so it is granted once however often the coordinator restarts."""

    training: int


def request_training(folder: Path) -> None:
    require_role(folder, "coordinator")
    if (folder / GENESIS_FILE).exists() and genesis_of(folder).charter.parent:
        raise FedidsError(f"{folder} coordinates a region, which trains when its parent does. Ask there.")
    heads = []
    if (folder / LEDGER_FILE).exists():
        with closing(BlockStore(folder / LEDGER_FILE, writable=False)) as store:
            heads = store.heads()
    TrainingRequest(training=1 + (Head.from_bytes(heads[-1]).training if heads else 0)).write(
        folder / _REQUEST_FILE
    )


def next_training(folder: Path, ledger: Ledger, every_hours: float | None) -> float | None:
    """The Unix time at which an idle coordinator should train, or None if only a request will start it."""
    request, done = folder / _REQUEST_FILE, ledger.chain.training
    if not done or (
        request.exists() and read_versioned(request, TrainingRequest, "Delete it.").training > done
    ):
        return time.time()
    if every_hours is None:
        return None
    heads = (Head.from_bytes(ledger.agreed_block(number).head) for number in reversed(range(len(ledger))))
    last = next(head for head in heads if head.kind in ("Opening", "Closing"))
    if last.kind == "Opening":  # an upgrade gave that training up
        return time.time()
    _, closed_at = ledger.chain.charter_at(last.number).verify(ledger.store.note(last.number) or "")
    return closed_at + 3600 * every_hours
