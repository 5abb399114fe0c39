"""The check of sizes between the roles, when a keeper, the coordinator or a site is at fault."""

import numpy as np
import pytest

from fedids.core.records import Refused, digest
from fedids.federation import messages
from fedids.federation.embedded import federate
from fedids.federation.keeper import Keeper
from fedids.federation.keeper_client import Stalled
from fedids.ledger import entries
from fedids.secagg import ring, sizes
from tests.federation.rig import begin, finish_round, meddle, rewrite
from tests.federation.test_keepers import FAULTS, KEEPER
from tests.federation.toy import toys, training

SITES = 4


def lie_about_squares(federation):
    def change(body, shares):
        if len(shares[0]) == SITES * sizes.SQUARE_WORDS * ring.WORD_BYTES:
            shares = [share[::-1] for share in shares]
        hashes = dict(zip(body.hashes, map(digest, shares), strict=True))
        return body.model_copy(update={"hashes": hashes}), shares

    rewrite(federation, KEEPER, messages.Shares, change)


def commit(federation):
    """Run a round up to its agreed commitments, and return the keepers' reveals."""
    coordinator = federation.coordinator
    begin(federation)
    coordinator.step()
    return coordinator.keeper_client.reveals(coordinator.chain.progress.entry.commitments)


def shifted(words):
    return ring.pack(ring.unpack(words) + np.uint64(1 << 30))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*FAULTS.values(), lie_about_squares], ids=[*FAULTS, "gives false squares"])
def test_one_of_four_keepers_neither_stops_a_blind_training_nor_gets_a_site_barred(tmp_path, fault):
    with federate(toys(SITES), tmp_path, seed=0, keepers=4) as federation:
        fault(federation)
        result = federation.run(training(rounds=3))
    assert (result.usable, result.head.barred, len(result.rounds[-1].accepted)) == (True, (), SITES)


def test_false_squares_from_one_of_three_keepers_void_the_round_and_bar_nobody(tmp_path):
    with federate(toys(SITES), tmp_path, seed=0) as federation:
        begin(federation)
        lie_about_squares(federation)
        assert "gave different shares" in finish_round(federation).void
        assert not federation.coordinator.chain.run.barred


def test_keepers_square_nothing_but_what_was_truly_opened(tmp_path):
    """Squares of chosen values would give the cover away, and with it the update's random sums."""
    with federate(toys(SITES), tmp_path, seed=0) as federation:
        reveals, client = commit(federation), federation.coordinator.keeper_client
        note = federation.coordinator.ledger.note
        measure = messages.Measure(note=note, reveals=reveals)
        opened, shares = client.unmask(measure, SITES * sizes.OPENED_WORDS)
        square = messages.Square(note=note, reveals=reveals, shares=tuple(shares))
        assert not client.poll(square, 60, attachments=[shifted(opened)]).messages
        assert len(client.poll(square, 60, attachments=[opened]).messages) == 3


def test_the_coordinator_cannot_bar_a_site_with_false_squares(tmp_path):
    with federate(toys(SITES), tmp_path, seed=0) as federation:
        reveals, coordinator = commit(federation), federation.coordinator
        data, shares = coordinator._steps._sketches(reveals)
        last = sizes.SQUARE_WORDS * ring.WORD_BYTES
        forged = data[:-last] + shifted(data[-last:])
        assert coordinator.ledger.draft(entries.Verdicts(reveals=reveals), forged).chain.run.barred
        with pytest.raises((Stalled, Refused), match="does not follow from the uploads"):
            coordinator.keeper_client.agree(entries.Verdicts(reveals=reveals), forged, shares)


@pytest.mark.slow
def test_a_keeper_that_restarts_before_every_message_still_checks_sizes(tmp_path):
    learners = toys(SITES)
    learners["site0"].scale = 1000
    with federate(learners, tmp_path, seed=0, durable=True) as federation:

        def restarted(request, _):
            federation.keepers[KEEPER].close()
            federation.keepers[KEEPER] = Keeper(federation.keepers[KEEPER].folder, federation.charter)
            return federation.keepers[KEEPER].handle(request)

        meddle(federation, KEEPER, restarted)
        result = federation.run(training(rounds=2))
        federation.keepers[KEEPER].close()
    assert (result.usable, result.head.barred) == (True, ("site0",))
