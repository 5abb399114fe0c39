"""The coordinator's part after a restore: catching up itself, and bringing other parties
their confirmations.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedids.core.records import Record, Refused, digest
from fedids.federation.keeper_client import KeeperClient, Stalled
from fedids.federation.link import Answers, Link
from fedids.federation.messages import CatchUp, Done, Message
from fedids.federation.restored.mark import Restoration
from fedids.federation.restored.messages import (
    FETCH_BLOCKS,
    Confirm,
    Confirmed,
    Fetch,
    Fetched,
    Restored,
    ResumeKeeper,
    ResumeSite,
)
from fedids.ledger.contracts import dispatch
from fedids.ledger.entries import Block, Head, Upload
from fedids.ledger.ledger import unpack_block
from fedids.secagg.signed import Signed

_ANSWER_SECONDS = 60


class Restorer:
    def __init__(self, folder: Path, link: Link, keeper_client: KeeperClient) -> None:
        self._link, self._ledger, self._keeper_client = link, link.ledger, keeper_client
        self._restoration = Restoration(folder)
        self._behind = self._restoration.pending
        self._resuming: set[str] = set()

    def resume(self, answers: Answers, ask_again: Callable[[Iterable[str]], Answers]) -> None:
        """Resume each party that answers that it was restored, and put its real answer or a refusal in
        `answers`.
        """
        restored = {name: said for name, said in answers.of(Restored).items() if name not in self._resuming}
        keepers = restored.keys() & self._ledger.chain.charter.keepers_by_name.keys()
        for names in (keepers, restored.keys() - keepers):
            if names:
                self._resuming |= names
                try:
                    resumed = self._confirm_to({name: restored[name] for name in names})
                    answers.update(resumed)
                    done = resumed.of(Done)
                    for name in done:
                        del answers.messages[name]
                    answers.update(ask_again(done))
                finally:
                    self._resuming -= names
        for name in answers.of(Restored):
            answers.refuse(name, Refused("it was restored from a backup, and waits for the keepers' word"))

    def _confirm_to(self, restored: Mapping[str, Restored]) -> Answers:
        ledger, nonces = self._ledger, {name: said.nonce for name, said in restored.items()}
        answers = self._keeper_client.poll(Confirm(note=ledger.note, nonces=nonces), _ANSWER_SECONDS)
        given = tuple(answers.messages[name].signed for name in answers.of(Confirmed))

        def resumption(name: str) -> Record:
            if name in ledger.chain.charter.keepers_by_name:
                return ResumeKeeper(note=ledger.note, confirmations=given)
            return ResumeSite(proof=ledger.prove(restored[name].size), confirmations=given)

        requests = {name: self._link.request(name, resumption(name)) for name in restored}
        return self._link.exchange(requests, _ANSWER_SECONDS)

    def catch_up(self) -> None:
        """If this coordinator was restored, take from the keepers the blocks and uploads that it has lost."""
        ledger = self._ledger
        while self._behind:
            size, charter = len(ledger), ledger.chain.charter
            answers = self._keeper_client.poll(Fetch(note="", since=size), _ANSWER_SECONDS)
            fetched = [
                (said, answers.messages[name].attachments) for name, said in answers.of(Fetched).items()
            ]
            # With fewer, a lying keeper could pass the latest training off as pruned, or hide blocks.
            if len(fetched) < min(charter.quorum, len(charter.keepers) - charter.quorum + 2):
                raise self._stalled(answers)
            for at in range(FETCH_BLOCKS):
                if not self._adopt(
                    [parts[at] for said, parts in fetched if at < min(said.blocks, len(parts))]
                ):
                    break
            if len(ledger) == size:
                if len(fetched) < charter.quorum:
                    # For the next try: a keeper that is itself restored may not have its handover yet.
                    self._keeper_client.poll(CatchUp(note=ledger.note), _ANSWER_SECONDS)
                    raise self._stalled(answers)
                self._take_promise([parts[0] for said, parts in fetched if said.promised and parts])
                self._take_uploads(part for said, parts in fetched for part in parts[said.promised :])
                self._behind = False
        # Fetched uploads are only in memory, so until their round ends each start fetches them again.
        if self._restoration.pending and not self._keeper_client.uploads:
            self._restoration.record(reached=len(ledger))

    def _stalled(self, answers: Answers) -> Stalled:
        charter = self._ledger.chain.charter
        return Stalled(
            f"the coordinator was restored from a backup, and needs {charter.quorum} keepers to catch up "
            f"({answers.explain(charter.keepers_by_name)}). Bring them back."
        )

    def _adopt(self, copies: Sequence[bytes]) -> bool:
        """Append the first sound copy of the next block, preferring whole copies.

        Tell whether there was one.
        """
        for block, note in sorted(_unpacked(copies), key=lambda copy: copy[0].pruned):
            with suppress(Refused):
                self._ledger.adopt(block, note)
                return True
        return False

    def _take_promise(self, copies: Sequence[bytes]) -> None:
        """Store any further block that so many keepers have signed that no other can take its place."""
        ledger, charter = self._ledger, self._ledger.chain.charter
        for block, votes in Counter(block for block, _ in _unpacked(copies)).most_common():
            if ledger.promised is None and votes > len(charter.keepers) - charter.quorum:
                with suppress(Refused):
                    entry = dispatch.read_entry(Head.from_bytes(block.head).kind, block.entry)
                    ledger.promise(ledger.draft(entry, block.data, block.entry))

    def _take_uploads(self, copies: Iterable[bytes]) -> None:
        ledger, held = self._ledger, self._keeper_client.uploads
        committed = set[Signed]()
        for chain in (ledger.chain, *([ledger.promised.chain] if ledger.promised else [])):
            if chain.latest and chain.latest.progress:
                committed.update(chain.progress.entry.uploads)
        for site in [site for site, message in held.items() if message.signed not in committed]:
            del held[site]
        for content in copies:
            with suppress(Refused):
                message = Message.from_bytes(content)
                vector = digest(b"".join(message.attachments[:1]))
                if message.signed in committed and vector == message.signed.read(Upload).vector:
                    held.setdefault(message.signed.sender, message)


def _unpacked(copies: Iterable[bytes]) -> list[tuple[Block, str]]:
    blocks = []
    for content in copies:
        with suppress(Refused):
            blocks.append(unpack_block(content))
    return blocks
