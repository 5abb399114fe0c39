"""The keeper role. It answers only from its own ledger, so a repeated request gets the same answer."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedids.core.records import Record, Refused, digest, require
from fedids.federation import messages, uploads
from fedids.federation.messages import Behind, Done, Message, Shares
from fedids.federation.restored import keeper as restored
from fedids.federation.restored.messages import Confirm, Fetch, ResumeKeeper
from fedids.ledger.charter import Charter
from fedids.ledger.contracts import dispatch, rounds
from fedids.ledger.entries import Aggregation, Commitments, Entry, Upload, Verdicts
from fedids.ledger.ledger import Ledger, unpack_block
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import LEDGER_FILE
from fedids.secagg import masks, ring, sizes
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Signed
from fedids.secagg.sketches import joint_key

Reply = tuple[Record, *tuple[bytes, ...]]
KeeperExtension = Callable[["Keeper", Any], Record]
_Step = Callable[["Keeper", Any, tuple[bytes, ...]], Reply]

# A linear map of each seed's masks, by the seed's number. Seed 0's part also takes in the uploads themselves,
# so that the parts of all the seeds add up to the same map of the updates.
_Parts = dict[int, ring.Words]


class _IsBehind(Exception):
    """The keeper has missed blocks or uploads, which the coordinator must send first."""


@dataclass(frozen=True)
class _HeldUpload:
    message: Message
    context: bytes
    seeds: dict[int, bytes]


class Keeper:
    def __init__(
        self,
        folder: Path,
        charter: Charter,
        extensions: Mapping[type[messages.KeeperRequest], KeeperExtension] | None = None,
        *,
        durable: bool = True,
    ) -> None:
        """`folder` holds the keeper's keys.

        A keeper that joins later first catches up as far as its handover.
        """
        self.folder, self.identity = folder, Identity.load(folder)
        self.ledger = Ledger(folder / LEDGER_FILE, charter, durable=durable)
        self.restoration = restored.KeeperRestoration(folder, self.identity.name, self.ledger)
        self._lock = threading.Lock()
        self._steps = _STEPS | {
            kind.__name__: (kind, _step_of(one)) for kind, one in (extensions or {}).items()
        }
        # A cache for the open round only, so that a new process can answer the next message. The coordinator
        # delivers again whatever is missing or damaged.
        self._cache, self._caches = folder / "uploads", durable
        self._cache.mkdir(exist_ok=True)
        self._held: dict[str, _HeldUpload] = {}
        self._computed: tuple[int, _Parts] = (0, {})  # the last shares, and the ledger's size then
        self._proofs: _Parts = {}  # each seed's part of the blind uploads' proofs of size, once sketched

    @property
    def charter(self) -> Charter:
        return self.ledger.chain.charter

    @property
    def _own(self) -> int:
        return self.charter.keepers.index(self.identity.public)

    @property
    def _seeds(self) -> list[int]:
        others = [number for number in range(len(self.charter.keepers)) if number != self._own]
        return others if self.charter.rules.secure else [0]

    def handle(self, message: bytes) -> bytes:
        return messages.answer(message, self.identity, self.charter, self._respond)

    def close(self) -> None:
        with self._lock:
            self.ledger.store.close()

    def _respond(self, request: Message) -> bytes:
        require(request.signed.kind in self._steps, f"a keeper does not take {request.signed.kind} messages")
        kind, step = self._steps[request.signed.kind]
        body = request.signed.read(kind)
        with self._lock:
            try:
                if kind is not Fetch:  # whose sender is behind
                    self._follow(body.note, request.attachments if kind is messages.CatchUp else ())
                require(
                    self.identity.public in self.charter.keepers,
                    f"these keys of {self.identity.name} are not a keeper's on the ledger",
                )
                answer = step(self, body, request.attachments)
                answer = self.restoration.withholds(body) or answer
            except _IsBehind:
                answer = (Behind(size=len(self.ledger)),)
            return messages.reply(self.identity, self.charter, self.ledger.chain.round, *answer)

    def _follow(self, note: str, blocks: tuple[bytes, ...]) -> None:
        """Bring the ledger up to the coordinator's checkpoint."""
        ledger, size = self.ledger, len(self.ledger)
        for block, agreed in map(unpack_block, blocks):
            if Checkpoint.of(agreed).size > len(ledger):
                ledger.adopt(block, agreed)
        theirs = Checkpoint.of(note) if note else Checkpoint(self.charter.origin, 0, ledger.tree.root(0))
        if ledger.promised and ledger.promised.checkpoint == theirs:
            ledger.agree(note)
        if len(ledger) > size and ledger.chain.phase not in ("committed", "judged"):
            self._held, self._computed = {}, (0, {})
            for path in self._cache.iterdir():
                path.unlink()
        if theirs.size > len(ledger):
            raise _IsBehind
        require(
            (theirs.size, theirs.root) == (len(ledger), ledger.root),
            f"the coordinator's ledger of {theirs.size} blocks is not this keeper's, which has {len(ledger)}",
        )

    def _caught_up(self, _: messages.CatchUp, __: tuple[bytes, ...]) -> Reply:
        return (Done(),)

    def _take_uploads(self, _: messages.Deliver, attachments: tuple[bytes, ...]) -> Reply:
        chain, refused = self.ledger.chain, {}
        require(chain.phase in ("open", "committed", "judged"), "no round is open")
        for content in attachments:
            message = Message.from_bytes(content)
            try:
                if chain.phase == "open":
                    rounds.check_upload(chain, message.signed)
                else:
                    require(message.signed in chain.progress.entry.uploads, "the update was not committed")
                self._hold(message)
                if self._caches:
                    (self._cache / digest(message.signed.sender.encode())).write_bytes(content)
            except Refused as error:
                refused[message.signed.sender] = str(error)
        return (messages.Receipt(refused=refused, commitment=digest(self.identity.reveal(len(self.ledger)))),)

    def _hold(self, message: Message) -> None:
        signed, upload = message.signed, message.signed.read(Upload)
        uploads.check_shape(self.ledger.chain, message)
        require(digest(message.attachments[0]) == upload.vector, "the vector is not the one that was signed")
        context, seeds = masks.context_of(self.charter.id, signed.round, upload.model, signed.sender), {}
        if self.charter.rules.secure:
            sealed = message.attachments[1 + self._own]
            seeds = masks.open_seeds(self.identity, self._own, sealed, upload.seeds, context)
        self._held[signed.sender] = _HeldUpload(message, context, seeds)

    def _find(self, committed: Signed) -> _HeldUpload:
        site = committed.sender
        if site not in self._held:
            with suppress(FileNotFoundError, Refused):
                self._hold(Message.from_bytes((self._cache / digest(site.encode())).read_bytes()))
        if site not in self._held or self._held[site].message.signed != committed:
            raise _IsBehind
        return self._held[site]

    def _cosign(self, proposal: messages.Propose, attachments: tuple[bytes, ...]) -> Reply:
        require(len(attachments) == 2, "a proposal has an entry and its data")
        entry, data = dispatch.read_entry(proposal.kind, attachments[0]), attachments[1]
        draft = self.ledger.draft(entry, data, attachments[0])
        draft.checkpoint.check_signature(proposal.signature, self.charter.coordinator)
        self._check_evidence(entry, data, proposal.shares)
        self.ledger.promise(draft)
        return (messages.Cosigned(line=draft.checkpoint.cosign(self.identity, int(time.time()))),)

    def _check_evidence(self, entry: Entry, data: bytes, shares: tuple[Signed, ...]) -> None:
        """Check what the contracts cannot, because it takes the uploads and this keeper's secrets."""
        if isinstance(entry, Commitments):
            mine = digest(self.identity.reveal(len(self.ledger)))
            require(
                entry.commitments.get(self.identity.name, mine) == mine, "the commitment is not this keeper's"
            )
            for committed in entry.uploads:
                self._find(committed)
        elif isinstance(entry, Verdicts) and self.ledger.chain.run.layout.blind:
            first = len(self.ledger.chain.progress.uploads) * sizes.OPENED_WORDS * ring.WORD_BYTES
            self._check_unmasking(self._squares(entry.reveals, data[:first], shares), data[first:], shares)
        elif isinstance(entry, Verdicts):
            self._check_unmasking(self._sketches(entry.reveals), data, shares)
        elif isinstance(entry, Aggregation):
            chain = self.ledger.chain
            if not chain.rules.defender.robust_rule or not chain.round:
                self._check_unmasking(self._sums(), data, shares)

    def _check_unmasking(self, parts: _Parts, data: bytes, shares: tuple[Signed, ...]) -> None:
        """Refuse `data` unless it is the sum of every seed's part.

        This keeper computes all parts but that of its own seed. What remains must be the part that two other
        keepers signed.
        """
        rest = ring.unpack(data)
        for part in parts.values():
            rest -= part
        if not self.charter.rules.secure:
            require(not ring.signed(rest).any(), "the block's data does not follow from the uploads")
            return
        wanted, witnesses = (self.ledger.root.hex(), digest(ring.pack(rest))), set()
        for signed in shares:
            party = self.charter.keepers_by_name.get(signed.sender)
            if party and party.name != self.identity.name:
                answer = signed.read(Shares)
                if (answer.root, answer.hashes.get(self._own)) == wanted:
                    signed.verify(party, self.charter.id)
                    witnesses.add(party.name)
        require(
            len(witnesses) >= 2, "the block's data does not follow from the uploads and the keepers' shares"
        )

    def _reveal(self, _: messages.Reveal, __: tuple[bytes, ...]) -> Reply:
        size = len(self.ledger)
        require(not size or self.ledger.chain.phase == "committed", "a reveal follows agreed commitments")
        return (messages.Revealed(reveal=self.identity.reveal(max(0, size - 1))),)

    def _measure(self, request: messages.Measure, _: tuple[bytes, ...]) -> Reply:
        return self._shares(self._sketches(request.reveals))

    def _square(self, request: messages.Square, attachments: tuple[bytes, ...]) -> Reply:
        require(len(attachments) == 1, "the request lacks what was opened")
        return self._shares(self._squares(request.reveals, attachments[0], request.shares))

    def _release(self, _: messages.Release, __: tuple[bytes, ...]) -> Reply:
        return self._shares(self._sums())

    def _attest(self, request: messages.Attest, _: tuple[bytes, ...]) -> Reply:
        return (messages.Attested(root=self.ledger.root.hex(), challenges=request.challenges),)

    def _shares(self, parts: _Parts) -> Reply:
        packed = {seed: ring.pack(part) for seed, part in parts.items()}
        hashes = {seed: digest(share) for seed, share in packed.items()}
        return (Shares(root=self.ledger.root.hex(), hashes=hashes), *packed.values())

    def _sketches(self, reveals: dict[str, bytes]) -> _Parts:
        chain = self.ledger.chain
        require(chain.phase == "committed", "only agreed commitments are sketched")
        rounds.check_reveals(chain, reveals)
        if self._computed[0] != chain.size:
            held = [self._find(committed) for committed in chain.progress.entry.uploads]
            vectors = (vector for seed in self._seeds for vector in _vectors(held, seed))
            key, proofs = joint_key(self.ledger.root, reveals), list[ring.Words]()
            rows = chain.run.layout.sketch(vectors, key, chain.probes, proofs).ravel()
            if proofs:
                self._proofs = dict(
                    zip(self._seeds, np.split(np.vstack(proofs), len(self._seeds)), strict=True)
                )
            self._computed = chain.size, dict(zip(self._seeds, np.split(rows, len(self._seeds)), strict=True))
        return self._computed[1]

    def _squares(self, reveals: dict[str, bytes], opened: bytes, shares: tuple[Signed, ...]) -> _Parts:
        """Compute this keeper's parts of the second step in the check of sizes.

        It first checks that `opened` is what the first step truly gave, since other values would show more of
        an update.
        """
        chain, parts = self.ledger.chain, self._sketches(reveals)
        require(chain.run.layout.blind, "only a blind training's sizes are checked so")
        require(len(opened) == len(parts[self._seeds[0]]) * ring.WORD_BYTES, "the wrong length was opened")
        self._check_unmasking(parts, opened, shares)
        key = joint_key(self.ledger.root, reveals)
        revealed = ring.unpack(opened).reshape(-1, sizes.OPENED_WORDS)
        return {
            seed: sizes.squares(proofs, key, revealed, chain.bounds).ravel()
            for seed, proofs in self._proofs.items()
        }

    def _sums(self) -> _Parts:
        chain = self.ledger.chain
        require(chain.phase == "judged", "only a set that a quorum has signed is summed")
        if self._computed[0] != chain.size:
            weights, add_up = chain.progress.weights, chain.run.layout.add_up
            held = [self._find(signed) for signed in chain.progress.entry.uploads if signed.sender in weights]
            self._computed = chain.size, {seed: add_up(_vectors(held, seed), weights) for seed in self._seeds}
        return self._computed[1]


def _step_of(extension: KeeperExtension) -> _Step:
    return lambda keeper, body, _: (extension(keeper, body),)


def _vectors(held: list[_HeldUpload], seed: int) -> Iterator[tuple[str, ring.Words]]:
    for upload in held:
        if seed:
            length = len(upload.message.attachments[0]) // ring.WORD_BYTES
            vector = masks.expand(upload.seeds[seed], upload.context, length)
        else:
            vector = uploads.vector_of(upload.message)
            if upload.seeds:
                vector += masks.expand(upload.seeds[0], upload.context, len(vector))
        yield upload.message.signed.sender, vector


_STEPS: dict[str, tuple[type[messages.KeeperRequest], _Step]] = {
    "CatchUp": (messages.CatchUp, Keeper._caught_up),
    "Deliver": (messages.Deliver, Keeper._take_uploads),
    "Propose": (messages.Propose, Keeper._cosign),
    "Reveal": (messages.Reveal, Keeper._reveal),
    "Measure": (messages.Measure, Keeper._measure),
    "Square": (messages.Square, Keeper._square),
    "Release": (messages.Release, Keeper._release),
    "Attest": (messages.Attest, Keeper._attest),
    "Confirm": (Confirm, lambda keeper, body, _: (restored.confirm(keeper.ledger, body),)),
    "ResumeKeeper": (ResumeKeeper, lambda keeper, body, _: (keeper.restoration.resume(body),)),
    "Fetch": (Fetch, lambda keeper, body, _: restored.fetch(keeper.ledger, body, keeper._cache.iterdir())),
}
