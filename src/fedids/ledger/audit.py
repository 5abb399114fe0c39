"""Auditing a ledger offline, from the public keys in its first block."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import FORMAT_VERSION, Refused, require
from fedids.core.storage import check_format_version, write_file
from fedids.ledger import contracts
from fedids.ledger.chain import Chain
from fedids.ledger.entries import Block, Founding
from fedids.ledger.merkle import Tree
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import LEDGER_FILE, BlockStore
from fedids.models.file import load_model

_MODEL_FILE = "model.safetensors"


class AuditFailed(FedidsError):
    def __init__(self, ledger: Path, block: int, reason: object) -> None:
        super().__init__(f"{ledger}: block {block} fails the audit: {reason}")
        self.block = block


@dataclass(frozen=True)
class Audited:
    """A block that has passed, the chain after it, and when it was cosigned."""

    block: Block
    chain: Chain
    note: str
    signed_at: int


@dataclass(frozen=True)
class Audit:
    chain: Chain
    note: str
    model: Path | None
    model_block: int | None  # the block that closed that model's training


def ledger_in(run: Path) -> Path:
    return run / LEDGER_FILE if run.is_dir() else run


def walk(ledger: Path, held: str | None = None, federation: str | None = None) -> Iterator[Audited]:
    """Check every signature and rerun every contract. `held` is a checkpoint that the ledger must contain."""
    with closing(BlockStore(ledger, writable=False)) as store:
        size, tree, number = max(1, store.agreed(), store.stored() - 1), Tree(), 0
        try:
            chain = _first_chain(store, federation)
            pinned = _read_held(chain, held) if held is not None else None
            for number in range(size):
                block, note = store.block(number), store.note(number)
                if block is None or note is None:
                    raise Refused("it is missing" if block is None else "its checkpoint is missing")
                tree.append(block.head)
                checkpoint, signed_at = chain.charter.verify(note)
                require(
                    (checkpoint.size, checkpoint.root) == (len(tree), tree.root()),
                    "it is not the cosigned one",
                )
                chain = contracts.replay(chain, block)
                if pinned and pinned.size == len(tree):
                    require(
                        pinned == checkpoint, "the ledger has forked from the held checkpoint, here or before"
                    )
                yield Audited(block, chain, note, signed_at)
            number = size
            require(not store.has_strays(), "there are records outside the numbered blocks")
            if pinned:
                require(pinned.size <= size, f"it is missing: the held checkpoint has {pinned.size} blocks")
        except Refused as error:
            raise AuditFailed(ledger, number, error) from None


def _first_chain(store: BlockStore, federation: str | None) -> Chain:
    first = store.block(0)
    if first is None:
        raise Refused("it is missing")
    charter = Founding.from_bytes(first.entry).charter
    check_format_version(store.path, charter.version, FORMAT_VERSION)
    require(federation in (None, charter.id), f"it founds the federation {charter.id}, not {federation}")
    return Chain(charter)


def _read_held(chain: Chain, held: str) -> Checkpoint:
    try:
        return chain.charter.verify(held)[0]
    except Refused as error:
        raise Refused(f"its keys did not sign the held checkpoint ({error})") from None


def verify(
    run: Path, *, model: Path | None = None, against: Path | None = None, federation: str | None = None
) -> Audit:
    """Audit a ledger, and tie a model file to it: `model`, or else the run folder's own.

    `against` is what the auditor holds from before: a checkpoint file, or another copy of the ledger.
    """
    ledger = ledger_in(run)
    if model is None and (run / _MODEL_FILE).exists():
        model = run / _MODEL_FILE
    loaded = load_model(model) if model else None
    copy = _notes_of(against) if against else []
    model_block, last = None, None
    for last in walk(ledger, copy[-1] if copy else None, federation):
        number, run_now = last.chain.size - 1, last.chain.latest
        if len(copy) > 1 and number < len(copy) and Checkpoint.of(copy[number]) != Checkpoint.of(last.note):
            raise AuditFailed(ledger, number, f"the ledger forks here from {against}")
        if loaded and run_now and last.chain.phase == "closed" and model_block is None:
            plan = run_now.plan
            if plan.describes(loaded) and plan.model_hash(loaded.weights) == run_now.snapshot.model_hash:
                model_block = number
    assert last is not None  # walk refuses an empty ledger
    if model and model_block is None:
        if last.chain.phase != "closed":
            reason = f"it is missing: the ledger ends before any training closed with the model {model}"
            raise AuditFailed(ledger, last.chain.size, reason)
        raise FedidsError(f"{model} is not the model of any training that closed on the ledger {ledger}")
    return Audit(last.chain, last.note, model, model_block)


def _notes_of(held: Path) -> list[str]:
    path = ledger_in(held)
    with path.open("rb") as file:
        is_ledger = file.read(6) == b"SQLite"
    if is_ledger:
        return [audited.note for audited in walk(path)]
    return [path.read_text(encoding="utf-8", errors="replace")]


def save_checkpoint(audit: Audit, path: Path) -> None:
    """Only an earlier checkpoint of the same federation is overwritten."""
    if path.exists() and not path.read_bytes().startswith(audit.chain.charter.origin.encode()):
        raise FedidsError(f"{path} exists and is not a checkpoint of this federation. Choose another name.")
    write_file(path, audit.note.encode())
