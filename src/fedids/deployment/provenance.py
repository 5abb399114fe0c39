"""Where a site's newest model came from, checked again from the proof that came with it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, require
from fedids.deployment.enrolment import genesis_of
from fedids.deployment.model_store import ModelStore
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Head
from fedids.ledger.notes import Checkpoint
from fedids.ledger.proofs import HeadProof
from fedids.models.file import load_model


@dataclass(frozen=True)
class Provenance:
    charter: Charter
    head: Head
    lines: list[str]


def check_provenance(folder: Path) -> Provenance:
    charter, store = genesis_of(folder).charter, ModelStore(folder)
    if not (entries := store.entries()):
        raise FedidsError(f"{folder} has received no model yet, and a site keeps no ledger")
    number = entries[-1].number
    path = store.path(number).with_suffix(".proof.json")
    try:
        proof = HeadProof.from_bytes(path.read_bytes())
        own, above = proof.verify(charter), proof.verify_parent(charter)
        origin = load_model(store.path(number)).notes.get("ledger", {})
        require(own[0].usable and origin.get("shared_model") == own[0].model, "it is of another model")
    except Refused as error:
        raise FedidsError(f"{path} proves nothing: {error}") from None
    lines = [f"Model {number} comes from {_signed(charter, own)}."]
    if above and charter.parent_charter:
        lines.append(f"That follows its parent's {_signed(charter.parent_charter, above)}.")
    return Provenance(charter, own[0], lines)


def _signed(charter: Charter, verified: tuple[Head, Checkpoint, int]) -> str:
    head, _, at = verified
    when = f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC"
    return f"block {head.number}, which a quorum of the keepers of {charter.id} signed on {when}"
