"""The coordinator and a keeper in league, with their keys and every message, out to read one site's update.

An attack names the guards that should stop it, by their refusals. The league always ignores those guards, so
that it is the honest parties who refuse. With `guarded` off they ignore them too, and the attack must work.
"""

import re
import secrets
import shutil
import sys
import threading
import zlib
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from fedids.core import records
from fedids.federation import messages
from fedids.federation.embedded import COORDINATOR, KEEPERS, federate
from fedids.federation.keeper_client import Stalled
from fedids.federation.messages import Message, Shares
from fedids.learning.learner import Update
from fedids.learning.state import State
from fedids.ledger.entries import Commitments, Upload
from fedids.secagg import masks, ring
from fedids.secagg.identity import Identity
from fedids.secagg.sketches import joint_key
from tests.federation.rig import UNSCREENED, meddle, ungroup
from tests.federation.toy import Toy

VICTIM, *OTHERS = (f"site{number}" for number in range(5))
*HONEST, CORRUPT = KEEPERS


class Secretive(Toy):
    """The worst case for a rerun: the same weights give the very same update, and dead weights give none.

    The sites' updates are independent, so that their mean says little of any one.
    """

    def train(self, plan, state):
        seed = [zlib.crc32(self.name.encode()), zlib.crc32(state.weights.tobytes())]
        vector = np.random.default_rng(seed).normal(0, 0.01 * self.scale * state.weights.any(), plan.size)
        self.updates.append(vector)
        return Update(vector.astype(np.float32), np.zeros(3))


class Adversary:
    def __init__(self, folder, monkeypatch, guarded):
        self.folder, self.monkeypatch, self.guarded = folder, monkeypatch, guarded
        self.rules, self.league = UNSCREENED, [CORRUPT]
        self.learners = {name: Secretive(name) for name in (VICTIM, *OTHERS)}
        self.refusals = []
        ungroup(monkeypatch)
        self._uploads, self._sums, self._sketches = {}, [], []
        self._unknown = {}  # for each upload's vector, its site and the weights behind it, unless it is zero
        self._stack, self._thread, self._lock = ExitStack(), threading.local(), threading.Lock()

    def start(self):
        """Start every party from what is in its folder."""
        self.stop()
        founded = federate(self.learners, self.folder / "live", self.rules, seed=0)
        self.federation = self._stack.enter_context(founded)
        self.coordinator = self.federation.coordinator
        for name in (*HONEST, *self.learners):
            self.watch(name)
        return self.federation

    def stop(self):
        self._stack.close()

    def remember(self):
        self.stop()
        shutil.copytree(self.folder / "live", self.folder / "past")
        self.start()

    def rewind(self, keepers):
        """Restart everyone, with the coordinator and these keepers as they were at `remember`."""
        self.stop()
        for name in (COORDINATOR, *keepers):
            shutil.rmtree(self.folder / "live/parties" / name)
            shutil.copytree(self.folder / "past/parties" / name, self.folder / "live/parties" / name)
        shutil.copy(self.folder / "past/ledger.sqlite", self.folder / "live")
        self.start()

    # Guards.

    def lawless(self):
        return not (self.guarded and getattr(self._thread, "honest", False))

    def ignore(self, guards):
        real = records.require

        def require(condition, reason):
            real(condition or (self.lawless() and re.search(guards, reason)), reason)

        for name, module in list(sys.modules.items()):
            if name.startswith("fedids.") and getattr(module, "require", None) is real:
                self.monkeypatch.setattr(module, "require", require)

    def swap(self, owner, name, lawless):
        """For a guard that is a computation, and not a refusal."""
        real = getattr(owner, name)
        self.monkeypatch.setattr(owner, name, lambda *given: (lawless if self.lawless() else real)(*given))

    @contextmanager
    def attack(self, stopped_by):
        with suppress(*[Stalled] * self.guarded):
            yield
        if self.guarded:
            assert any(re.search(stopped_by, reason) for reason in self.refusals), self.refusals
            assert self.error() > 0.5
        else:
            assert self.error() < 0.01

    # Moves.

    def gather(self):
        return self.coordinator.collector.collect().answers.messages

    def commit(self, uploads):
        keeper_client, uploads = (
            self.coordinator.keeper_client,
            sorted(uploads, key=lambda upload: upload.signed.sender),
        )
        commitments, _ = keeper_client.deliver({upload.signed.sender: upload for upload in uploads})
        signed = tuple(upload.signed for upload in uploads)
        keeper_client.agree(Commitments(uploads=signed, commitments=commitments, waited=0, refused={}))

    def release(self):
        """Have the open round judged, and take the keepers' shares of its sum, without completing it."""
        coordinator = self.coordinator
        while coordinator.chain.phase != "judged":
            coordinator.step()
        request = messages.Release(note=coordinator.ledger.note)
        return coordinator.keeper_client.unmask(request, coordinator.chain.run.layout.sum_length)

    def forge(self, name, words=None, identity=None):
        """An upload to the open round, of zeros and under a stranger's keys unless they are given."""
        chain, identity = self.coordinator.chain, identity or Identity(name, secrets.token_bytes(32))
        words = np.zeros(chain.run.layout.length(VICTIM), np.uint64) if words is None else words
        model, charter = chain.run.snapshot.digest, chain.charter
        masked = masks.mask(words, charter.keepers, masks.context_of(charter.id, chain.round, model, name))
        vector, seeds = records.digest(masked.vector), masked.seed_hashes
        body = Upload(training=chain.training, model=model, vector=vector, seeds=seeds, quality=1, spent=None)
        content = messages.reply(identity, charter, chain.round, body, masked.vector, *masked.sealed)
        self._uploads[vector] = Message.from_bytes(content)
        return self._uploads[vector]

    def ask(self, name, body, *attachments):
        link = self.coordinator.link
        return link.exchange({name: link.request(name, body, *attachments)}, None)

    def drop(self, *names):
        for name in names:
            del self.federation.transport.parties[name]

    # What the league learns.

    def watch(self, name, honest=True):
        def how(request, handle):
            self._thread.honest = honest
            try:
                answer = handle(request)
            finally:
                self._thread.honest = False
            with self._lock:
                self._note(Message.from_bytes(request), Message.from_bytes(answer), honest)
            return answer

        meddle(self.federation, name, how)

    def _note(self, request, answer, honest):
        signed, chain = answer.signed, self.coordinator.chain
        if signed.kind == "Declined":
            self.refusals.append(signed.read(messages.Declined).reason)
        elif signed.kind == "Receipt":
            self.refusals += signed.read(messages.Receipt).refused.values()
        elif signed.kind == "Upload" and signed.round:
            vector, weights = signed.read(Upload).vector, State.from_bytes(request.attachments[0]).weights
            self._uploads[vector] = answer
            if honest and weights.any():
                self._unknown[vector] = (signed.sender, weights.tobytes())
        elif signed.kind == "Shares" and chain.round and signed.sender == HONEST[0]:
            share = answer.attachments[list(signed.read(Shares).hashes).index(KEEPERS.index(CORRUPT))]
            self._note_share(request.signed, chain, ring.unpack(share))

    def _note_share(self, request, chain, share):
        layout, size, uploads = chain.run.layout, chain.run.plan.size, chain.progress.uploads
        bare = {site: self._strip(upload.vector, [CORRUPT]) for site, upload in uploads.items()}
        if request.kind == "Release":
            weights = chain.progress.weights
            total = layout.add_up(((site, bare[site]) for site in weights), weights) + share
            terms = {self._unknown.get(uploads[site].vector): weight for site, weight in weights.items()}
            self._sums.append((terms, _numbers(total)[:size]))
        elif VICTIM in uploads:
            key = joint_key(self.coordinator.ledger.root, request.read(messages.Measure).reveals)
            rows = layout.sketch(bare.items(), key, self.coordinator.chain.probes).reshape(len(bare), -1)
            rows += share.reshape(len(bare), -1)
            units = ((VICTIM, unit) for unit in np.eye(size, len(bare[VICTIM]), dtype=np.uint64))
            projection = (
                ring.signed(layout.sketch(units, key, self.coordinator.chain.probes)).reshape(size, -1).T
            )
            sketch = _numbers(rows[list(bare).index(VICTIM)])
            self._sketches.append((self._unknown.get(uploads[VICTIM].vector), projection, sketch))

    def _strip(self, vector, keepers):
        """An upload without every mask whose seed these keepers can open."""
        message, seeds = self._uploads[vector], {}
        signed, upload = message.signed, message.signed.read(Upload)
        context = masks.context_of(signed.federation, signed.round, upload.model, signed.sender)
        for name in keepers:
            keeper, own = self.federation.keepers[name].identity, KEEPERS.index(name)
            seeds |= masks.open_seeds(keeper, own, message.attachments[1 + own], upload.seeds, context)
        words = ring.unpack(message.attachments[0])
        return sum((masks.expand(seed, context, len(words)) for seed in seeds.values()), words)

    def error(self):
        """The least relative error of any estimate of any of the victim's updates. Guessing zero scores 1."""
        truths = self.learners[VICTIM].updates
        unknowns, size = list(dict.fromkeys(self._unknown.values())), len(truths[0])
        weights = np.array([[terms.get(unknown, 0) for unknown in unknowns] for terms, _ in self._sums])
        solved = np.zeros((len(unknowns), size))
        if self._sums:
            solved = np.linalg.pinv(weights) @ np.array([total for _, total in self._sums])
        guesses = [_numbers(self._strip(vector, self.league))[:size] for vector in self._unknown]
        for unknown, guess in zip(unknowns, solved, strict=True):
            if seen := [(rows, sketch) for of, rows, sketch in self._sketches if of == unknown]:
                rows, sketch = map(np.concatenate, zip(*seen, strict=True))
                guess = guess + np.linalg.lstsq(rows, sketch - rows @ guess)[0]
            guesses.append(guess)
        return min(
            np.linalg.norm(guess - true) / np.linalg.norm(true) for guess in guesses for true in truths
        )


def _numbers(words):
    return ring.signed(words) * ring.STEP
