"""How the coordinator has the keepers agree blocks, and collects their shares of the masks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from fedids.core.errors import FedidsError
from fedids.core.records import Record, Refused, digest, join, require, split
from fedids.core.storage import write_file
from fedids.federation import messages
from fedids.federation.link import Answers, Link, Wait
from fedids.federation.messages import Behind, Message, Shares
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Entry, Head
from fedids.ledger.ledger import Draft
from fedids.secagg import ring
from fedids.secagg.signed import Body, Signed

_BATCH_BYTES = 16 << 20


class Stalled(FedidsError):
    """The keepers cannot go on for now. Nothing is lost: the coordinator resumes where it stopped."""


class KeeperClient:
    def __init__(self, link: Link, folder: Path, timeout: float, durable: bool) -> None:
        self._link, self._ledger, self._timeout = link, link.ledger, timeout
        self._cache, self._durable = folder / "uploads", durable
        self._away: set[str] = set()
        self._withheld: dict[str, int] = {}  # for each keeper that has withheld a reveal, the last such block
        self.uploads: dict[str, Message] = {}
        with suppress(FileNotFoundError, Refused):  # the keepers have copies, so it may never be missed
            cached = map(Message.from_bytes, split(self._cache.read_bytes()))
            self.uploads = {message.signed.sender: message for message in cached}

    @property
    def _charter(self) -> Charter:
        return self._ledger.chain.charter

    def ask(
        self,
        request: Record,
        kind: type[Body],
        attachments: Sequence[bytes] = (),
        check: Callable[[str, Body, Message], None] = lambda *_: None,
        enough: Callable[[Mapping[str, Message]], bool] = lambda _: True,
    ) -> Answers:
        """Ask the keepers until a quorum has given answers of this `kind` that pass `check`."""
        keepers, answers = list(self._charter.keepers_by_name), Answers({}, {})
        for attempt in count(0 if self._away else 1):
            # One that did not answer is not waited for again in this round, unless the rest are too few.
            asked = [
                name
                for name in keepers
                if name not in answers.messages and (attempt or name not in self._away)
            ]
            new = self.poll(request, self._timeout, asked, attachments)
            bodies = new.of(kind)
            for name, message in list(new.messages.items()):
                try:
                    require(name in bodies, "it could not be brought up to date")
                    check(name, bodies[name], message)
                except Refused as error:
                    new.refuse(name, error)
            answers.update(new)
            self._away = set(keepers) - answers.messages.keys()
            if len(answers.messages) >= self._charter.quorum and (enough(answers.messages) or attempt):
                break
            step = type(request).__name__
            if attempt and not self._link.retry(Wait(step, tuple(sorted(self._away)), True, attempt)):
                raise Stalled(
                    f"{step} needs {self._charter.quorum} keepers ({answers.explain(keepers)}). "
                    "Bring them back and start again; the run resumes where it stopped."
                )
        return answers

    def poll(
        self,
        request: Record,
        timeout: float,
        names: Sequence[str] | None = None,
        attachments: Sequence[bytes] = (),
    ) -> Answers:
        """Ask these keepers, or all, just once, and catch up any that are behind.

        This waits for no quorum.
        """
        asked = list(self._charter.keepers_by_name) if names is None else names
        answers = self._send(asked, request, attachments, timeout)
        behind = [name for name, lag in answers.of(Behind).items() if self._catch_up(name, lag.size)]
        answers.update(self._send(behind, request, attachments, timeout))
        return answers

    def agree(self, entry: Entry, data: bytes = b"", shares: Sequence[Signed] = ()) -> None:
        self.propose(self._ledger.draft(entry, data), shares)

    def propose(self, draft: Draft, shares: Sequence[Signed] = ()) -> None:
        self._ledger.promise(draft)
        checkpoint, block = draft.checkpoint, draft.block
        signature = checkpoint.sign(self._link.identity)
        proposal = messages.Propose(
            note=self._ledger.note,
            kind=Head.from_bytes(block.head).kind,
            signature=signature,
            shares=tuple(shares),
        )

        def check(name: str, answer: messages.Cosigned, _: Message) -> None:
            cosigned = checkpoint.cosigned_at(answer.line, self._charter.keepers_by_name[name])
            one_line = answer.line.find("\n") == len(answer.line) - 1 < 500
            require(cosigned is not None and one_line, "its cosignature is malformed")

        lines = self.ask(proposal, messages.Cosigned, (block.entry, block.data), check).of(messages.Cosigned)
        self._ledger.agree(checkpoint.note([signature, *(lines[name].line for name in sorted(lines))]))
        if self._ledger.chain.phase not in ("committed", "judged"):
            self.uploads, self._away = {}, set()
            self._cache.unlink(missing_ok=True)

    def upload(self, site: str) -> Message:
        if site not in self.uploads:
            raise Stalled(f"{self._cache} has lost the open round's uploads. Restore it from a backup.")
        return self.uploads[site]

    def inform(self) -> None:
        """Tell the keepers of the last checkpoint, which the next request would otherwise do."""
        self.ask(messages.CatchUp(note=self._ledger.note), messages.Done)

    def deliver(self, uploads: Mapping[str, Message]) -> tuple[dict[str, str], dict[str, str]]:
        """Hand a round's uploads to the keepers. Return their commitments, and the uploads that they refuse.

        As many keepers as a quorum can spare are ignored, beginning with those that refuse the most.
        """
        contents = [message.to_bytes() for message in uploads.values()]
        write_file(self._cache, join(contents), durable=self._durable)
        self.uploads = {}
        objections: dict[str, dict[str, str]] = {name: {} for name in self._charter.keepers_by_name}
        receipts = {}
        for batch in _batches(iter(contents)):
            receipts = self.ask(messages.Deliver(note=self._ledger.note), messages.Receipt, batch).of(
                messages.Receipt
            )
            for keeper, receipt in receipts.items():
                objections[keeper] |= {site: why for site, why in receipt.refused.items() if site in uploads}
        ranked = sorted(receipts, key=lambda keeper: len(objections[keeper]))
        holding = [k for at, k in enumerate(ranked) if at < self._charter.quorum or not objections[k]]
        refused = {site: f"{k}: {why[:500]}" for k in holding for site, why in objections[k].items()}
        self.uploads = {site: message for site, message in uploads.items() if site not in refused}
        # One withheld reveal makes a round void, so its keeper is asked for no more while others can be.
        ranked = sorted(receipts, key=lambda keeper: (self._withheld.get(keeper, 0), keeper not in holding))
        drawing = [k for at, k in enumerate(ranked) if at < self._charter.quorum or k not in self._withheld]
        return {keeper: receipts[keeper].commitment for keeper in sorted(drawing)}, refused

    def reveals(self, commitments: Mapping[str, str]) -> dict[str, bytes]:
        """Collect the random values that the keepers committed to, from those that answer."""

        def check(name: str, answer: messages.Revealed, _: Message) -> None:
            require(
                name not in commitments or digest(answer.reveal) == commitments[name],
                "its reveal is not the one that it committed to",
            )

        request = messages.Reveal(note=self._ledger.note)
        revealed = self.ask(
            request, messages.Revealed, (), check, lambda got: commitments.keys() <= got.keys()
        )
        self._withheld |= dict.fromkeys(commitments.keys() - revealed.messages.keys(), len(self._ledger))
        return {
            name: answer.reveal
            for name, answer in sorted(revealed.of(messages.Revealed).items())
            if name in commitments
        }

    def unmask(self, request: Record, length: int, *attachments: bytes) -> tuple[bytes, list[Signed]]:
        """Add up one share for each seed, and return the sum with the signed answers behind it.

        It raises `Refused` unless two keepers give the same share of each seed.
        """
        keepers = list(self._charter.keepers_by_name)

        def check(name: str, answer: Shares, message: Message) -> None:
            held = [seed for seed, keeper in enumerate(keepers) if keeper != name]
            sizes = [len(share) for share in message.attachments]
            require(
                (answer.root, list(answer.hashes)) == (self._ledger.root.hex(), held)
                and sizes == [length * ring.WORD_BYTES] * len(held),
                "its shares are malformed",
            )

        answers = self.ask(request, Shares, attachments, check)
        claims, total = answers.of(Shares), np.zeros(length, np.uint64)
        for seed in range(len(keepers)):
            holders = {name: claim.hashes[seed] for name, claim in claims.items() if seed in claim.hashes}
            agreed, votes = Counter(holders.values()).most_common(1)[0]
            copies = (answers.messages[n].attachments[list(claims[n].hashes).index(seed)] for n in holders)
            share = next((copy for copy in copies if digest(copy) == agreed), None)
            if votes < 2 or share is None:
                raise Refused(f"{' and '.join(holders)} gave different shares, so one of them is false")
            total += ring.unpack(share)
        return ring.pack(total), [message.signed for message in answers.messages.values()]

    def _send(
        self, names: Sequence[str], request: Record, attachments: Sequence[bytes], timeout: float
    ) -> Answers:
        requests = {name: self._link.request(name, request, *attachments) for name in names}
        return self._link.exchange(requests, timeout)

    def _catch_up(self, name: str, size: int) -> bool:
        """Send a keeper the blocks after its `size`, and the open round's uploads."""
        ledger = self._ledger
        blocks = map(ledger.packed, range(max(0, size), len(ledger)))
        uploads = (message.to_bytes() for message in self.uploads.values())
        for kind, contents in ((messages.CatchUp, blocks), (messages.Deliver, uploads)):
            for batch in _batches(contents):
                if name not in self._send([name], kind(note=ledger.note), batch, self._timeout).messages:
                    return False
        return True


def _batches(contents: Iterator[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for content in contents:
        batch.append(content)
        size += len(content)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
