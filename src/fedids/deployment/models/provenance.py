"""Checking where a site's model came from, by the proof that came with it."""

from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, require
from fedids.core.times import in_words, utc
from fedids.deployment.folders import role_of
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.models.store import Entry, ModelStore
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Head
from fedids.ledger.integrity import require_sound
from fedids.ledger.notes import Checkpoint
from fedids.ledger.proofs import HeadProof
from fedids.ledger.store import LEDGER_FILE
from fedids.ledger.tiers import region_ledgers
from fedids.models.file import load_model


@dataclass(frozen=True)
class Provenance:
    charter: Charter
    head: Head
    lines: list[str]


def promote_checked(folder: Path, number: int | None, author: str) -> Entry:
    """Promote the newest model, or the one with this number, unless the record of its origin is damaged."""
    store = ModelStore(folder)
    entries = store.entries()
    for entry in entries[-1:] if number is None else [one for one in entries if one.number == number]:
        try:
            check_origin(folder, entry)
        except FedidsError as error:
            raise FedidsError(
                f"model {entry.number} was not promoted: {error}. Restore a copy that passes "
                "`fedids ledger verify`."
            ) from None
    return store.promote(number, author)


def check_origin(folder: Path, entry: Entry) -> str | None:
    """Check what vouches for a site's model: the proof that it came with, or its simulated run's ledgers.

    Where there is a proof, this returns the hash that it gives for the shared weights.
    """
    above, run = folder.resolve().parent, folder.resolve().parent.parent
    if role_of(folder):
        if "ledger" in load_model(ModelStore(folder).path(entry.number)).notes:
            return check_provenance(folder, entry.number).head.model
    elif above.name == "sites" and (run / "config.toml").exists():
        if require_sound(run / LEDGER_FILE).size <= entry.block:
            raise FedidsError(f"the ledger {run / LEDGER_FILE} ends before the model's block, {entry.block}")
        for ledger in region_ledgers(run):
            require_sound(ledger)
    return None


def check_provenance(folder: Path, number: int | None = None) -> Provenance:
    charter, store = genesis_of(folder).charter, ModelStore(folder)
    if not (entries := store.entries()):
        raise FedidsError(f"{folder} has received no model yet, and a site keeps no ledger")
    number = number or entries[-1].number
    path = store.path(number).with_suffix(".proof.json")
    try:
        proof = HeadProof.from_bytes(path.read_bytes())
        own, above = proof.verify(charter), proof.verify_parent(charter)
        origin = load_model(store.path(number)).notes.get("ledger", {})
        require(own[0].usable and origin.get("shared_model") == own[0].model, "it is of another model")
    except FileNotFoundError:
        raise FedidsError(f"{path} is missing") from None
    except Refused as error:
        raise FedidsError(f"{path} proves nothing: {error}") from None
    lines = [f"Model {number} comes from {_signed(charter, own)}."]
    if above and charter.parent_charter:
        lines.append(f"That follows its parent's {_signed(charter.parent_charter, above)}.")
    return Provenance(charter, own[0], lines)


def _signed(charter: Charter, verified: tuple[Head, Checkpoint, int]) -> str:
    head, _, at = verified
    when = in_words(utc(at))
    return f"block {head.number}, which a quorum of the keepers of {charter.id} signed on {when}"
