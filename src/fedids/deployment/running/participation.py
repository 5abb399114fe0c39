"""What the coordinator tells each site of its own part in a training, since a site holds no ledger.

It is sent once the training has closed, so a poisoner cannot steer by it from round to round.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import Field

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_if_present
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.models.store import ModelStore
from fedids.federation.coordinator import Coordinator
from fedids.federation.history import RoundRecord
from fedids.federation.messages import Done
from fedids.federation.site import Site
from fedids.ledger.entries import Head, Reason
from fedids.ledger.proofs import HeadProof

STANDING_FILE = "standing.json"
_CLOSING_FILE = "closing.proof.json"
_MOST_REASONS = 20


class Standing(Versioned):
    """How a site fared in a training, as the coordinator reports it.

    `reasons` says why the site was left out of each of the last rounds that lacked it.
    """

    training: int
    rounds: int
    trust: float | None
    accepted: int
    excluded: int
    reasons: dict[int, Reason] = Field(max_length=_MOST_REASONS)

    @classmethod
    def of(cls, site: str, training: int, rounds: Sequence[RoundRecord]) -> "Standing":
        reasons = [(r.round, why) for r in rounds if (why := r.excluded.get(site) or r.refused.get(site))]
        return cls(
            training=training,
            rounds=len(rounds),
            trust=next((record.trust[site] for record in reversed(rounds) if site in record.trust), None),
            accepted=sum(site in record.accepted for record in rounds),
            excluded=len(reasons),
            reasons=dict(reasons[-_MOST_REASONS:]),
        )


def keep_standing(site: Site, standing: Standing) -> Done:
    standing.write(site.folder / STANDING_FILE)
    return Done()


def read_standing(folder: Path) -> Standing | None:
    return read_if_present(folder / STANDING_FILE, Standing, "Delete it.")


def keep_closing(folder: Path, proof: HeadProof) -> None:
    """Keep the checked proof that came with a model, whether or not the site takes that model."""
    write_file(folder / _CLOSING_FILE, proof.to_bytes())


def read_closing(folder: Path) -> Head | None:
    """Check and return the signed head that the last model came with.

    Earlier releases kept its proof only beside that model.
    """
    store = ModelStore(folder)
    paths = (folder / _CLOSING_FILE, store.path(len(store.entries())).with_suffix(".proof.json"))
    if not (path := next((path for path in paths if path.exists()), None)):
        return None
    try:
        return HeadProof.from_bytes(path.read_bytes()).verify(genesis_of(folder).charter)[0]
    except Refused as error:
        raise FedidsError(f"{path} proves nothing: {error}. Restore it from a backup.") from None


def why_barred(folder: Path, name: str) -> str | None:
    """Say why this site was barred, if it was when the last training that gave it a model closed."""
    head, own = read_closing(folder), read_standing(folder)
    if not head or name not in head.barred:
        return None
    if name in head.review.barred:
        why = "In an investigation, only the model that was trained without it was good."
        why += " It sits the next training out, and still gets the model."
    elif own and own.training == head.training and own.reasons:
        number, reason = max(own.reasons.items())
        why = f"Its update was left out of round {number}: {reason.rstrip('.')}."
    elif own and own.training == head.training:
        why = "It sat that training out after an investigation, and can take part in the next."
    else:
        why = "The coordinator has not said why. Any keeper's Overview shows it."
    return (
        f"This site was barred when training {head.training} closed. {why} Check its labels and its sensor."
    )


class StandingReports:
    """Tells each site its standing once, when it is first connected after a training."""

    def __init__(self) -> None:
        self._told: dict[str, int] = {}

    def send(self, coordinator: Coordinator, connected: Collection[str]) -> None:
        training, members = coordinator.chain.training, coordinator.chain.members.sites
        if sites := [site for site in members if site in connected and self._told.get(site) != training]:
            rounds = coordinator.result().rounds
            coordinator.ask({site: Standing.of(site, training, rounds) for site in sites})
            self._told |= dict.fromkeys(sites, training)
