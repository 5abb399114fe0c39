"""The ledger as the coordinator or a keeper runs it: the stored blocks, and the chain that they add up to."""

from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.plugins import NotInstalled
from fedids.core.records import Refused, join, require, split
from fedids.ledger.chain import Chain
from fedids.ledger.charter import VERSION, Charter
from fedids.ledger.contracts import dispatch
from fedids.ledger.entries import Block, Entry, Head, Opening
from fedids.ledger.merkle import Tree
from fedids.ledger.notes import Checkpoint
from fedids.ledger.proofs import HeadProof
from fedids.ledger.store import BlockStore

_PRUNED = b"pruned"


@dataclass(frozen=True)
class Draft:
    """A block that has passed its contract."""

    block: Block
    chain: Chain
    checkpoint: Checkpoint


def unpack_block(content: bytes) -> tuple[Block, str]:
    """Read the block and the checkpoint that `Ledger.packed` made. Neither is checked."""
    parts = split(content, most=7)
    pruned = parts[5:] == [_PRUNED] and not parts[2]
    require(len(parts) == 5 or pruned, "a block is malformed")
    return Block(parts[0], parts[1], parts[2], parts[3], pruned), parts[4].decode(errors="replace")


class Ledger:
    """Appends a block in three steps: `draft` runs its contract, `promise` stores it, and `agree` ends it."""

    def __init__(self, path: Path, charter: Charter, *, durable: bool = True) -> None:
        self.store = BlockStore(path, writable=True, durable=durable)
        heads = self.store.heads()
        self.tree = Tree(heads)
        last = self.store.block(len(heads) - 1)
        self.head, self.outcome = (last.head, last.outcome) if last else (b"", b"")
        self.note = self.store.note(len(heads) - 1) or ""
        try:
            if heads:
                checkpoint = Checkpoint.of(self.note)
                require(checkpoint.origin == charter.origin, "it was begun with other parties, rules or seed")
                require(checkpoint.root == self.root, "its blocks have been changed")
            self.chain = self._recover(charter, [Head.from_bytes(head) for head in heads])
            if heads:
                self.chain.charter_at(len(heads) - 1).verify(self.note)
            signed = self.store.block(len(heads))
            self.promised = self._drafted(signed, dispatch.replay(self.chain, signed)) if signed else None
        except (Refused, NotInstalled) as error:
            self.store.close()
            raise FedidsError(f"the ledger {path} cannot be resumed: {error}") from None

    def __len__(self) -> int:
        return self.chain.size

    @property
    def root(self) -> bytes:
        return self.tree.root()

    def draft(self, entry: Entry, data: bytes, content: bytes = b"") -> Draft:
        require(
            not _is_pruned(self.chain) or isinstance(entry, Opening) or self.chain.version < VERSION,
            "this copy of the ledger ends in a training that was pruned",
        )
        chain, block = dispatch.extend(self.chain, entry, data, content)
        return self._drafted(block, chain)

    def promise(self, draft: Draft) -> None:
        """Store a block before signing it, so that no restart makes a party sign two blocks in one place."""
        if self.promised is None:
            self.store.add_block(len(self), draft.block)
            self.promised = draft
        require(
            self.promised.block.head == draft.block.head, "another block was already signed in this place"
        )

    def agree(self, note: str) -> None:
        """Append the promised block, which a quorum has cosigned."""
        checkpoint, _ = self.chain.charter.verify(note)
        if self.promised is None or checkpoint != self.promised.checkpoint:
            raise Refused("the checkpoint is not of the block that was signed")
        self.store.add_note(len(self), note)
        self._append(self.promised, note)

    def adopt(self, block: Block, note: str) -> None:
        """Append a block that a quorum agreed while this party was away."""
        checkpoint, _ = self.chain.charter.verify(note)
        require(checkpoint.root == self.tree.root_with(block.head), "the block is not the cosigned one")
        draft = self._drafted(block, _after_agreed(self.chain, block))
        self.store.add_agreed(len(self), block, note)
        self._append(draft, note)

    def prove(self, since: int) -> HeadProof:
        """Prove the last block to a party that has seen `since` blocks."""
        since = min(since, len(self))
        return HeadProof(
            note=self.note,
            head=self.head.decode(),
            inclusion=tuple(self.tree.inclusion(len(self) - 1)),
            since=since,
            handovers=tuple(handover for _, handover in self.chain.handovers),
            consistency=tuple(self.tree.consistency(since)) if since > 0 else (),
            parent=self.chain.parent_proof,
        )

    def agreed_block(self, number: int) -> Block:
        return self.store.agreed_block(number)

    def packed(self, number: int) -> bytes:
        """Pack a stored block and its checkpoint, if it has one yet, for sending to another party."""
        block, note = self.agreed_block(number), self.store.note(number) or ""
        parts = [block.head, block.entry, block.data, block.outcome, note.encode()]
        return join([*parts, _PRUNED] if block.pruned else parts)

    def _drafted(self, block: Block, chain: Chain) -> Draft:
        return Draft(
            block, chain, Checkpoint(chain.charter.origin, chain.size, self.tree.root_with(block.head))
        )

    def _append(self, draft: Draft, note: str) -> None:
        self.tree.append(draft.block.head)
        self.head, self.outcome = draft.block.head, draft.block.outcome
        self.chain, self.note, self.promised = draft.chain, note, None

    def _recover(self, charter: Charter, heads: list[Head]) -> Chain:
        """Skim the earlier trainings, and replay the last."""
        last = max((head.number for head in heads if head.kind == "Opening"), default=0)
        chain = dispatch.skim(Chain(charter), heads[:last], self.agreed_block)
        for head in heads[last:]:
            chain = _after_agreed(chain, self.agreed_block(head.number))
        return chain


def _is_pruned(chain: Chain) -> bool:
    """Whether only the heads of the last training are known, as for a party part way through catching up."""
    return chain.latest is None and chain.phase != "idle"


def _after_agreed(chain: Chain, block: Block) -> Chain:
    """Return the chain after an agreed block.

    From a pruned block until the next training the contracts cannot run, so the quorum's signatures must do.
    """
    if block.pruned or (_is_pruned(chain) and Head.from_bytes(block.head).kind not in ("Opening", "Upgrade")):
        return dispatch.follow(chain, block)
    return dispatch.replay(chain, block)
