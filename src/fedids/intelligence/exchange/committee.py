"""The coordinator's requests to the committee, which is the keepers whose keys make up the present tokens.

A keeper that does not answer, or whose proof fails, is left out. That changes every token, but costs no
quota. It stays out for the rest of the day, since sites refuse a committee whose members take turns.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from fedids.core.records import Refused, require
from fedids.federation.coordinator import Coordinator
from fedids.federation.link import Answers
from fedids.intelligence.exchange import oprf
from fedids.intelligence.exchange.messages import (
    ANSWER_SECONDS,
    FEWEST_KEEPERS,
    Blinded,
    Evaluate,
    Evaluated,
    Evaluation,
)
from fedids.secagg.signed import Signed

# One request covers this many sites, which is a few seconds' work for a keeper.
_SITES_AT_ONCE = 10


class Committee:
    """The committee of one exchange.

    `keys` has the public key of each keeper that is still in it, and `last` those of the day's previous
    exchange. Each refusal of a site or a keeper is written to `notices`.
    """

    def __init__(
        self, coordinator: Coordinator, day: int, last: Mapping[str, bytes], notices: dict[str, str]
    ) -> None:
        self._coordinator, self._day, self._notices = coordinator, day, notices
        offered = {name: answer.key for name, answer in self._poll((), None).of(Evaluated).items()}
        self.keys = {name: key for name, key in offered.items() if not last or last.get(name) == key}
        self.check()

    def check(self) -> None:
        reason = (
            f"tokens need {FEWEST_KEEPERS} keepers that answer truly, and were not left out earlier today"
        )
        require(len(self.keys) >= FEWEST_KEEPERS, reason)

    def evaluate(self, asked: Mapping[str, Signed]) -> dict[str, list[Signed]]:
        """Send each site's `Blinded` message to the keepers, and return their signed evaluations by site."""
        sites, evaluations = list(asked), defaultdict[str, list[Signed]](list)
        for start in range(0, len(sites), _SITES_AT_ONCE):
            batch = {site: asked[site] for site in sites[start : start + _SITES_AT_ONCE]}
            answers = self._poll(tuple(batch.values()), list(self.keys)).of(Evaluated)
            for name in [name for name in self.keys if name not in answers]:
                self._leave_out(name, "it gave no answer")
            for site, blinded in batch.items():
                evaluations[site] = self._checked(site, blinded.read(Blinded), answers)
        return {
            site: [one for one in given if one.sender in self.keys] for site, given in evaluations.items()
        }

    def _checked(self, site: str, blinded: Blinded, answers: Mapping[str, Evaluated]) -> list[Signed]:
        """Return the valid evaluations for one site.

        If fewer than half of the keepers gave one, the site is at fault. Otherwise the keepers that did not
        are left out.
        """
        served, charter = {}, self._coordinator.chain.charter
        for name, key in self.keys.items():
            if signed := answers[name].given.get(site):
                with suppress(Refused):
                    signed.verify(charter.keepers_by_name[name], charter.id)
                    said = signed.read(Evaluation)
                    require((said.key, said.points) == (key, blinded.points), "it answers another question")
                    oprf.verify(key, said.points, said.results, said.proof)
                    served[name] = signed
        if 2 * len(served) < len(self.keys):
            reasons = [answers[name].refused.get(site, "no reason given") for name in self.keys]
            self._notices[site] = f"the keepers refused it: {max(reasons, key=reasons.count)}"
            return []
        for name in self.keys.keys() - served.keys():
            self._leave_out(name, f"its evaluation for {site} was missing or false")
        return list(served.values())

    def _leave_out(self, name: str, reason: str) -> None:
        del self.keys[name]
        self._notices[name] = f"its key is left out of the tokens: {reason}"

    def _poll(self, asked: tuple[Signed, ...], names: list[str] | None) -> Answers:
        request = Evaluate(note=self._coordinator.ledger.note, day=self._day, asked=asked)
        answers = self._coordinator.keeper_client.poll(request, ANSWER_SECONDS, names)
        for name, refusal in answers.refusals.items():
            self._notices[name] = f"it takes no part in the tokens: {refusal.reason}"
        return answers
