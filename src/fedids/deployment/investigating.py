"""What operators can do when sites have objected to a model: approve an investigation, and request it."""

from collections.abc import Sequence
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.text import counted, listed
from fedids.deployment.folders import require_role
from fedids.deployment.joining import membership
from fedids.deployment.joining.enrolment import InvestigationRequest, genesis_of, read_file
from fedids.federation.history import read_objections, read_rounds
from fedids.ledger.chain import Chain
from fedids.ledger.contracts import investigations
from fedids.ledger.entries import Head, Investigation
from fedids.ledger.store import LEDGER_FILE, last_agreed

REQUEST_FILE = "investigation.json"
_MOST_NAMES, _MOST_CANDIDATES = 5, 10

WHAT_IT_REVEALS = (
    "An investigation trains about five models, each without some of the sites. By comparing them, every "
    "member can tell what each site taught, such as which site has seen a family of attack. A poisoner can "
    "provoke an investigation just to learn that."
)


def approve_investigation(folder: Path) -> tuple[str, Path]:
    """Write a keeper's approval. Return a sentence that says who objected, and the approval's file."""
    require_role(folder, "keeper")
    _, wanted = _wanted(folder)
    objected = _who_objected(folder, wanted.training)
    return objected, membership.write_approval(folder, wanted, f"investigate-{wanted.training}")


def request_investigation(folder: Path, approvals: Sequence[Path]) -> None:
    require_role(folder, "coordinator")
    chain, wanted = _wanted(folder)
    approved = membership.with_approvals(wanted, membership.read_approvals(approvals))
    try:
        investigations.check_approved(chain, approved)
    except FedidsError as error:
        raise FedidsError(
            f"{error}. Each keeper's operator runs: fedids federation approve DIR --investigation"
        ) from None
    InvestigationRequest(investigation=approved).write(folder / REQUEST_FILE)


def requested_investigation(folder: Path, training: int) -> Investigation | None:
    """Return the requested investigation of this training. A request lapses once another training opens."""
    if not (folder / REQUEST_FILE).exists():
        return None
    requested = read_file(folder / REQUEST_FILE, InvestigationRequest).investigation
    return requested if requested.training == training else None


def review_warnings(folder: Path) -> list[str]:
    """Say what the sites' judgements of the last training leave for operators to do.

    `folder` is a coordinator's or a keeper's, since only those have a ledger.
    """
    head, _ = last_agreed(folder / LEDGER_FILE)
    if head is None or head.phase != "closed":
        return []
    found = [
        f"an investigation found that {site} spoiled the model, so it sits the next training out. Ask its "
        "operator to check its labels and its sensor, or revoke it."
        for site in head.review.barred
    ]
    if any(votes.objections for votes in head.candidates.values()) and not head.followed:
        found.append(_findings(folder, head))
    if head.review.objections:
        outcome = "The other sites were given it" if head.usable else "No site was given it"
        found.append(f"{_who_objected(folder, head.training)}. {outcome}. {_next_step(folder)}")
    return found


def _findings(folder: Path, head: Head) -> str:
    """Describe the objections to each candidate, from which operators may tell whom to ask."""
    trained: dict[int, set[str]] = {number: set() for number in head.candidates}
    for record in read_rounds(folder / LEDGER_FILE):
        if record.training == head.training and record.candidate in trained:
            trained[record.candidate].update(record.accepted)
    everyone = set[str]().union(*trained.values())
    left_out = {number: listed(sorted(everyone - sites), _MOST_NAMES) for number, sites in trained.items()}
    counts = "; ".join(
        f"{votes.objections} without {left_out[number] or 'the others'}"
        for number, votes in sorted(head.candidates.items())[:_MOST_CANDIDATES]
    )
    return (
        f"training {head.training} was an investigation, and its candidates drew these objections: {counts}. "
        "A site that spoils the model is missing from those with the fewest. Two sites in league can make "
        "an honest one look so, so ask its operator before you revoke it."
    )


def _next_step(folder: Path) -> str:
    if genesis_of(folder).charter.parent:
        return "Only the parent federation can investigate."
    try:
        _, wanted = _wanted(folder)
    except FedidsError as error:
        return f"The coordinator's operator can run `fedids federation train DIR`, but {error}."
    if requested_investigation(folder, wanted.training):
        return "An investigation has been requested."
    return (
        "To investigate, each keeper's operator runs `fedids federation approve DIR --investigation`, and "
        "the coordinator's then runs `fedids federation investigate DIR APPROVAL...`."
    )


def _who_objected(folder: Path, training: int) -> str:
    sites = read_objections(folder / LEDGER_FILE, training)
    who = f"{counted(len(sites), 'member')} ({listed(sites, _MOST_NAMES)})"
    return f"{who} objected to the model of training {training}"


def _wanted(folder: Path) -> tuple[Chain, Investigation]:
    """Return the chain, and the investigation that this party's own ledger allows, without approvals."""
    chain, (_, note) = membership.chain_of(folder), last_agreed(folder / LEDGER_FILE)
    if reason := investigations.obstacle(chain, note):
        raise FedidsError(f"there can be no investigation: {reason}")
    return chain, Investigation(training=chain.training, note=note)
