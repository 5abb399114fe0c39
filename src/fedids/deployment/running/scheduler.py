"""When the next training is due: the first at once, later ones on the schedule or on request."""

import time
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.versioned import Versioned, read_versioned
from fedids.deployment.folders import require_role
from fedids.deployment.joining.enrolment import genesis_of, has_joined
from fedids.ledger.entries import Head
from fedids.ledger.ledger import Ledger
from fedids.ledger.store import LEDGER_FILE, last_agreed

_REQUEST_FILE = "wanted.json"


class TrainingRequest(Versioned):
    """Asks for the training with this number, so it is granted once however often the
    coordinator restarts.
    """

    training: int


def request_training(folder: Path) -> None:
    require_role(folder, "coordinator")
    if has_joined(folder) and genesis_of(folder).charter.parent:
        raise FedidsError(f"{folder} coordinates a region, which trains when its parent does. Ask there.")
    head, _ = last_agreed(folder / LEDGER_FILE)
    TrainingRequest(training=head.training + 1 if head else 1).write(folder / _REQUEST_FILE)


def next_training(folder: Path, ledger: Ledger, every_hours: float | None) -> float | None:
    """Return the Unix time of an idle coordinator's next training, or None if that waits for a request."""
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
