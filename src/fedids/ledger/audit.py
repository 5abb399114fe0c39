"""Auditing a ledger offline. The audit trusts only the public keys in the first block."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.plugins import NotInstalled
from fedids.core.records import Refused, require, split
from fedids.core.storage import write_file
from fedids.core.text import counted
from fedids.learning.plan.planning import Plan
from fedids.ledger.chain import Chain
from fedids.ledger.charter import VERSION
from fedids.ledger.contracts import dispatch, openings, pooling
from fedids.ledger.entries import Block, Head, Opening
from fedids.ledger.integrity import Damage, signed_blocks
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import LEDGER_FILE, open_to_read
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.secagg import ring

PRUNED = "their rounds' sums and sketches were pruned, so only a copy that has them can show them right"

_MODEL_FILE = "model.safetensors"


class AuditFailed(FedidsError):
    def __init__(self, ledger: Path, block: int, reason: object) -> None:
        super().__init__(f"{ledger}: block {block} fails the audit: {reason}")
        self.ledger, self.block = ledger, block


@dataclass(frozen=True)
class Audited:
    """A block that has passed the audit, with the chain after it and the Unix time of its cosignature.

    `not_rerun` says why its contract could not be run again, if it could not.
    """

    block: Block
    chain: Chain
    note: str
    signed_at: int
    not_rerun: str | None


@dataclass(frozen=True)
class Audit:
    """What an audit found: the chain at the ledger's end, and where the model file came from."""

    chain: Chain
    note: str
    model: Path | None
    model_block: int | None
    """This block closed the training that made `model`."""
    not_rerun: Mapping[str, Sequence[int]]
    """These blocks had only their signatures and hashes checked. The keys are the reasons."""
    model_warning: str = ""
    """This says why `model` is not what the sites were given, if it is not."""

    @property
    def caveats(self) -> list[str]:
        return [
            f"The contracts of {counted(len(numbers), 'block')}, from {numbers[0]} to {numbers[-1]}, were "
            f"not run again: {reason}. Their signatures and hashes are sound."
            for reason, numbers in self.not_rerun.items()
        ]


def ledger_in(run: Path) -> Path:
    return run / LEDGER_FILE if run.is_dir() else run


def walk(ledger: Path, held: str | None = None, federation: str | None = None) -> Iterator[Audited]:
    """Yield each block once its signatures are checked and, where that is possible, its contract is rerun.

    `held` is a checkpoint that the ledger must contain. `federation` is the id that it must have.
    """
    with open_to_read(ledger) as store:
        number, chain, pinned, reason = 0, None, None, None
        try:
            for signed in signed_blocks(store):
                number = signed.number
                if chain is None:
                    chain, id = Chain(signed.charter), signed.charter.id
                    require(federation in (None, id), f"it founds the federation {id}, not {federation}")
                    pinned = _read_held(chain, held) if held is not None else None
                if pinned and pinned.size == number + 1:
                    chain.charter.verify(held or "")
                    require(
                        pinned == Checkpoint.of(signed.note),
                        "the ledger has forked from the held checkpoint, here or before",
                    )
                chain, reason = _after(chain, signed.block, reason)
                yield Audited(signed.block, chain, signed.note, signed.signed_at, reason)
            if chain is None:
                raise Refused("it is missing" if store.block(0) is None else "its checkpoint is missing")
            number = chain.size
            if pinned:
                require(pinned.size <= number, f"it is missing: the held checkpoint has {pinned.size} blocks")
        except Damage as damage:
            raise AuditFailed(ledger, damage.block, damage.reason) from None
        except Refused as error:
            raise AuditFailed(ledger, number, error) from None


def _after(chain: Chain, block: Block, reason: str | None) -> tuple[Chain, str | None]:
    """Return the chain after `block`, and why its contract could not be run, if it could not.

    `reason` is the same for the block before.
    """
    head = Head.from_bytes(block.head)
    if block.pruned:
        reason = PRUNED
    elif head.version < VERSION:
        reason = f"they follow version {head.version} of the contracts, and this fedids has version {VERSION}"
    # Once a block of a training is not replayed, the state that its later blocks need is unknown.
    elif not reason or head.kind in ("Opening", "Upgrade"):
        try:
            return dispatch.replay(chain, block), None
        except NotInstalled as error:
            reason = f"the {error.kind} {error.name!r} is not installed"
    return dispatch.follow(chain, block), reason


def _read_held(chain: Chain, held: str) -> Checkpoint:
    try:
        # Keepers change, so theirs are checked only once the audit has come to that block.
        checkpoint = Checkpoint.of(held)
        require(checkpoint.origin == chain.charter.origin, "the checkpoint is another federation's")
        checkpoint.check_signature(held, chain.charter.coordinator)
        return checkpoint
    except Refused as error:
        raise Refused(f"its keys did not sign the held checkpoint ({error})") from None


def verify(
    run: Path,
    *,
    model: Path | None = None,
    against: Path | None = None,
    federation: str | None = None,
    complete: bool = False,
) -> Audit:
    """Audit a ledger, and find the training that made `model`, or else the run folder's own model file.

    `against` is a checkpoint file or another copy of the ledger, which the auditor kept from before. If
    `complete` is true, a block whose contract cannot be run again fails the audit.
    """
    ledger = ledger_in(run)
    loaded = load_model(model) if model else None
    if model is None and (run / _MODEL_FILE).exists():
        with suppress(NotInstalled):  # the blocks of its training will say so
            model, loaded = run / _MODEL_FILE, load_model(run / _MODEL_FILE)
    copy = _notes_of(against) if against else []
    model_block, last, not_rerun = None, None, defaultdict[str, list[int]](list)
    model_warning = ""
    firsts: dict[str, Block] = {}  # the training's first block of each kind
    for last in walk(ledger, copy[-1] if copy else None, federation):
        head, number = Head.from_bytes(last.block.head), last.chain.size - 1
        firsts = {} if head.kind == "Opening" else firsts
        if head.kind != "Relay" or (head.round == 1 and head.phase == "open"):
            firsts.setdefault(head.kind, last.block)
        if last.not_rerun and complete:
            raise AuditFailed(
                ledger, number, f"the contracts from here cannot be run again: {last.not_rerun}"
            )
        if last.not_rerun:
            not_rerun[last.not_rerun].append(number)
        if len(copy) > 1 and number < len(copy) and Checkpoint.of(copy[number]) != Checkpoint.of(last.note):
            raise AuditFailed(ledger, number, f"the ledger forks here from {against}")
        if loaded and not loaded.trees and (head.kind == "Closing" or head.usable) and model_block is None:
            with suppress(NotInstalled):  # it trained another kind of model
                plan = last.chain.latest.plan if last.chain.latest else _plan_in(last.chain, firsts)
                if plan.describes(loaded) and plan.model_hash(loaded.all_weights, head.plan) == head.model:
                    model_block, model_warning = number, _warning_of(loaded, head)
    assert last is not None  # walk refuses an empty ledger
    if model and model_block is None:
        if "Closing" not in firsts:
            reason = f"it is missing: the ledger ends before any training closed with the model {model}"
            raise AuditFailed(ledger, last.chain.size, reason)
        raise FedidsError(f"{model} is not the model of any training that closed on the ledger {ledger}")
    return Audit(last.chain, last.note, model, model_block, dict(not_rerun), model_warning)


def _warning_of(model: Model, head: Head) -> str:
    """Say why a model with the right weights may still not be what the sites were given.

    The ledger's hash covers the weights, but neither their approval nor a choice among candidates.
    """
    if head.followed:  # a region closes before its parent has decided
        return ""
    if not head.usable:
        return "That training's model was withheld, and no site was given it."
    admitted = [head.candidates[number].admitted for number in sorted(head.candidates)]
    if not model.ensemble or model.ensemble.admitted.tolist() == admitted:
        return ""
    return "It admits other candidates than most sites did, as a site's own copy may."


def _plan_in(chain: Chain, firsts: Mapping[str, Block]) -> Plan:
    """Rebuild a training's plan from its opening and from its first sum, which holds the statistics."""
    opening = firsts["Opening"]
    opening_entry = Opening.from_bytes(opening.entry)
    plan = openings.plan_of(chain.rules, opening_entry, opening.data)
    if opening_entry.parent:
        relayed = split(firsts["Relay"].data)[1:] if "Relay" in firsts else []
        return plan.model_copy(update={"sums": Plan.from_bytes(relayed[0]).sums}) if relayed else plan
    if chain.pooled:
        return pooling.with_pooled(chain, plan)
    if plan.statistics_blocks and "Aggregation" in firsts:
        # Before version 3, the sum began with a mark for each class.
        layout = plan.statistics_layout
        return plan.fitted(layout.sums(ring.unpack(firsts["Aggregation"].data)[-layout.sum_length :]))
    return plan


def _notes_of(held: Path) -> list[str]:
    path = ledger_in(held)
    with path.open("rb") as file:
        is_ledger = file.read(6) == b"SQLite"
    if is_ledger:
        return [audited.note for audited in walk(path)]
    return [path.read_text(encoding="utf-8", errors="replace")]


def save_checkpoint(audit: Audit, path: Path) -> None:
    """Write the audited checkpoint. It overwrites only an earlier checkpoint of the same federation."""
    if path.exists() and not path.read_bytes().startswith(audit.chain.charter.origin.encode()):
        raise FedidsError(f"{path} exists and is not a checkpoint of this federation. Choose another name.")
    write_file(path, audit.note.encode())
