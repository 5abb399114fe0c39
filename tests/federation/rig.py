"""Ways to meddle with an embedded federation, and plain arithmetic to check it by."""

import numpy as np

from fedids.federation.history import RoundRecord
from fedids.federation.messages import Declined, Message, kind_of, peek, reply
from fedids.ledger import entries
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import cohorts
from fedids.secagg import ring
from tests.federation.toy import training

# Masks, keepers and the range check, without the verdicts of the defence, which vary with the projection.
UNSCREENED = Rules(defence="none")


class Meddled:
    """A party whose answers `meddle(request, handle)` gives."""

    def __init__(self, party, meddle):
        self.party, self.meddle = party, meddle

    def handle(self, request):
        return self.meddle(request, self.party.handle)


def meddle(federation, name, how):
    parties = federation.transport.parties
    parties[name] = Meddled(parties[name], how)


def silence(federation, name, when, heard=False):
    """No answer comes to the requests whose statement `when` picks. If `heard`, the party still acts."""

    def how(request, handle):
        if not when(peek(request)):
            return handle(request)
        if heard:
            handle(request)
        return b""

    meddle(federation, name, how)


def rewrite(federation, name, kind, change):
    """The party signs `change(body, attachments)` in place of each of its answers of one kind."""
    identity = {**federation.sites, **federation.keepers}[name].identity

    def how(request, handle):
        answer = handle(request)
        if kind_of(answer) != kind.__name__:
            return answer
        message = Message.from_bytes(answer)
        body, attachments = change(message.signed.read(kind), list(message.attachments))
        return reply(identity, federation.charter, message.signed.round, body, *attachments)

    meddle(federation, name, how)


def begin(federation, schedule=None, earlier=None, **settings):
    """Open a training, and run it up to its first round."""
    coordinator = federation.coordinator
    coordinator.begin(training(**settings), schedule or Schedule(), earlier)
    while not coordinator.chain.round:
        coordinator.step()


def finish_round(federation) -> RoundRecord:
    records = []
    while not records:
        federation.coordinator.step(records.append)
    return records[0]


def approved(federation, action, party, keepers=None):
    """A change of members, with the approval of these keepers' operators, or of all."""
    change = entries.Membership(action=action, party=party)
    keepers = federation.keepers.values() if keepers is None else keepers
    approvals = tuple(entries.approve(keeper.identity, federation.charter, change) for keeper in keepers)
    return change.model_copy(update={"approvals": approvals})


def weights_of(federation):
    return federation.coordinator.chain.run.snapshot.state.weights


def reason_of(answer):
    return peek(answer).read(Declined).reason


def assert_moved_by(before, after, updates, weights=None):
    """Within half a fixed-point step, and the rounding of float32 weights."""
    mean = np.average(np.array(updates, np.float64), axis=0, weights=weights)
    assert np.abs(mean).max() > 1000 * ring.STEP
    np.testing.assert_allclose(after, before + mean, rtol=0, atol=ring.STEP / 2 + 2.0**-22)


def ungroup(monkeypatch):
    """Any accepted sites may be summed, as under differential privacy, which leaves other guards alone."""
    monkeypatch.setattr(cohorts, "apply_to", lambda *_: False)
