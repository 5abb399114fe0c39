"""A site's part in coming back from a backup.

Its masks are drawn anew for every upload, and it refuses a round if it has forgotten its last summed update.
That leaves its place in the ledger, which must not go back, and its privacy budget.
"""

from collections import Counter
from collections.abc import Iterable

from fedids.core.records import require
from fedids.federation.restored.mark import Restoration
from fedids.federation.restored.messages import Budget, ResumeSite, confirming
from fedids.federation.site_state import SiteState
from fedids.learning.learner import Learner
from fedids.learning.learner_state import LearnerState
from fedids.learning.privacy.accounting import GaussianRelease, PrivacyAccount
from fedids.ledger.charter import Charter

_LEAST_NOISE, _MOST_NOISE, _HALVINGS = 1e-3, 1e6, 24


def resume(
    restoration: Restoration,
    request: ResumeSite,
    charter: Charter,
    name: str,
    state: SiteState,
    learner: Learner,
) -> None:
    """Resume a restored site if a quorum of keepers confirms the ledger, and charge the privacy that it
    forgot.

    `state` must have taken the request's checkpoint as its place in the ledger.
    """
    if not restoration.pending:
        return
    said = confirming(request.confirmations, charter, name, restoration.nonce, state.memory.root)
    # A promised block may be agreed unknown to the keeper, and be the opening of a training.
    votes = Counter(one.budgets.get(name, ()) for one in said if not one.promised)
    budgets, count = votes.most_common(1)[0] if votes else ((), 0)
    require(
        count >= charter.quorum,
        f"it was restored from a backup, and only {count} of the {charter.quorum} keepers that it needs "
        "have confirmed the ledger",
    )
    if budgets:
        learner.restore(_charged(LearnerState.from_bytes(learner.snapshot()), budgets).to_bytes())
    state.store()
    restoration.record(reached=state.memory.size)


def _charged(memory: LearnerState, budgets: Iterable[Budget]) -> LearnerState:
    """Charge the whole budget of each private training that the site was in.

    The ledger cannot give the true amount, since it lacks any update that the coordinator kept off it.
    """
    for epsilon, delta in budgets:
        memory.account, memory.delta = _spent_up_to(memory.account, epsilon, delta), delta
    memory.claimed_rows = memory.claimed_rows or 1  # it may have forgotten its offer to an open training
    return memory


def _spent_up_to(account: PrivacyAccount, epsilon: float, delta: float) -> PrivacyAccount:
    """Return the account with the one further release that just brings it to `epsilon`."""
    if account.epsilon(delta) >= epsilon:
        return account
    reaches, falls_short = _LEAST_NOISE, _MOST_NOISE
    for _ in range(_HALVINGS):
        noise = (reaches * falls_short) ** 0.5
        if account.plus(GaussianRelease(1.0, noise, 1)).epsilon(delta) >= epsilon:
            reaches = noise
        else:
            falls_short = noise
    return account.plus(GaussianRelease(1.0, reaches, 1))
