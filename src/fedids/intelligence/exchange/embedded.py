"""Runs one exchange of sightings in a single process, with the same roles that a deployment uses."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import cast

from fedids.federation.embedded import federate
from fedids.intelligence.exchange.campaigns import Campaign
from fedids.intelligence.exchange.correlator import exchange
from fedids.intelligence.exchange.evaluator import Evaluator
from fedids.intelligence.exchange.reporter import Reporter
from fedids.intelligence.exchange.sharing import Sharing
from fedids.learning.learner import Learner
from fedids.ledger.store import LEDGER_FILE, charter_in


class _IdleLearner:
    """Stands in for the learner of a site that will not be asked to train."""

    def restore(self, snapshot: bytes) -> None:
        pass


def exchange_in_process(
    folder: Path, states: Mapping[str, Path], sharing: Sharing, clock: Callable[[], float] = time.time
) -> list[Campaign]:
    """Run an exchange among the sites whose state folders are in `states`.

    The federation is the one in `folder`, and is founded there if there is none.
    """
    charter, evaluator = charter_in(folder / LEDGER_FILE), Evaluator(clock)
    reporter = Reporter(lambda site: states[site.identity.name], sharing, clock)
    learners = dict.fromkeys(states, cast(Learner, _IdleLearner()))
    founded = partial(
        federate, learners, folder, extensions=reporter.extensions, keeper_extensions=evaluator.extensions
    )
    with (
        founded(charter.rules, seed=charter.seed, keepers=len(charter.keepers)) if charter else founded()
    ) as federation:
        return exchange(federation.coordinator, folder, now=clock())
