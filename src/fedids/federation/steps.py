"""The steps of a training, each of which ends in one agreed block. The ledger's phase says which is next."""

from collections.abc import Iterable

import numpy as np

from fedids.core.records import Refused, require
from fedids.federation import messages
from fedids.federation.collection import Collector
from fedids.federation.keeper_client import KeeperClient, Stalled
from fedids.federation.link import Answers
from fedids.federation.uploads import vector_of
from fedids.ledger import entries
from fedids.ledger.chain import Chain
from fedids.ledger.contracts import judgements
from fedids.ledger.ledger import Ledger
from fedids.secagg import ring, sizes
from fedids.secagg.signed import Signed
from fedids.secagg.sketches import joint_key


class Steps:
    def __init__(self, ledger: Ledger, keeper_client: KeeperClient, collector: Collector) -> None:
        self._ledger, self._keeper_client, self._collector = ledger, keeper_client, collector

    @property
    def _chain(self) -> Chain:
        return self._ledger.chain

    def take_next(self) -> None:
        steps = {"open": self._commit, "committed": self._judge, "judged": self._aggregate}
        steps.get(self._chain.phase, self._close)()

    def _commit(self) -> None:
        """Steps 1 and 2: sites train from the cosigned round, and their commitments go on the ledger."""
        chain, collected = self._chain, self._collector.collect()
        answers, commitments = collected.answers, dict[str, str]()
        if len(answers.messages) >= chain.needed:
            commitments, unfit = self._keeper_client.deliver(answers.messages)
            for site, reason in unfit.items():
                answers.refuse(site, Refused(reason))
        refused = {site: declined.reason[:300] for site, declined in sorted(answers.refusals.items())}
        spent = {site for site, declined in answers.refusals.items() if declined.cause == "budget"}
        if len(answers.messages) >= chain.needed:
            uploads = tuple(answers.messages[site].signed for site in sorted(answers.messages))
            entry = entries.Commitments(
                uploads=uploads, commitments=commitments, waited=collected.waited, refused=refused
            )
            self._keeper_client.agree(entry)
        elif chain.run.plan.training.epsilon and spent and len(chain.sample.keys() - spent) < chain.needed:
            self._close()
        else:
            reason = f"{len(answers.messages)} of the {chain.needed} updates needed came in"
            if missing := answers.explain(chain.sample):
                reason += f" ({missing})"
            self._keeper_client.agree(entries.Void(reason=reason, waited=collected.waited, refused=refused))

    def _judge(self) -> None:
        """Steps 3 and 4: the keepers draw a projection and unmask the sketches, for the contract."""
        chain = self._chain
        try:
            reveals = self._reveals()
            sketches, shares = self._sketches(reveals)
        except Refused as error:
            if self._ledger.promised:
                raise Stalled(f"round {chain.round} cannot be judged: {error}") from None
            self._keeper_client.agree(entries.Void(reason=str(error)))
        else:
            self._keeper_client.agree(entries.Verdicts(reveals=reveals), sketches, shares)

    def _reveals(self) -> dict[str, bytes]:
        if promised := self._ledger.promised:  # before a restart, and a keeper may have gone down since
            return entries.Verdicts.from_bytes(promised.block.entry).reveals
        commitments = self._chain.progress.entry.commitments
        reveals = self._keeper_client.reveals(commitments)
        require(
            reveals.keys() == commitments.keys(),
            f"{', '.join(commitments.keys() - reveals)} withheld its reveal",
        )
        return reveals

    def _sketches(self, reveals: dict[str, bytes]) -> tuple[bytes, list[Signed]]:
        chain, note = self._chain, self._ledger.note
        layout, sites = chain.run.layout, chain.progress.uploads
        if not chain.rules.secure:
            key, proofs = joint_key(self._ledger.root, reveals), list[ring.Words]()
            rows = layout.sketch(self._vectors(sites), key, chain.probes, proofs)
            squares = ring.pack(sizes.squares(np.vstack(proofs), key, rows, chain.bounds)) if proofs else b""
            return ring.pack(rows) + squares, []
        unmask, measure = self._keeper_client.unmask, messages.Measure(note=note, reveals=reveals)
        opened, shares = unmask(measure, len(sites) * layout.sketch_length(chain.probes))
        if not layout.blind:
            return opened, shares
        square = messages.Square(note=note, reveals=reveals, shares=tuple(shares))
        squares, more = unmask(square, len(sites) * sizes.SQUARE_WORDS, opened)
        return opened + squares, shares + more

    def _aggregate(self) -> None:
        """Steps 5 and 6: the keepers release the masks' sum, check the result, and cosign the new model."""
        chain = self._chain
        if not self._chain.rules.secure:
            self._keeper_client.agree(entries.Aggregation(), ring.pack(self._plain_sum()))
            return
        try:
            release = messages.Release(note=self._ledger.note)
            total, shares = self._keeper_client.unmask(release, chain.run.layout.sum_length)
        except Refused as error:
            raise Stalled(
                f"round {chain.round} cannot be completed: {error}. Repair it and start again."
            ) from None
        self._keeper_client.agree(entries.Aggregation(), total, shares)

    def _plain_sum(self) -> ring.Words:
        rules, layout, weights = self._chain.rules, self._chain.run.layout, self._chain.progress.weights
        total = layout.add_up(self._vectors(weights), weights)
        if rule := rules.defender.robust_rule:
            for number, weight in enumerate(layout.weight_totals(weights)[: len(layout.blocks)]):
                if weight:
                    rows = layout.block_rows(self._vectors(weights), number)
                    layout.set_block(total, number, rule(rows, rules.assumed_attackers), weight)
        return total

    def _close(self) -> None:
        # Also under privacy, where an update that came too late for its round has still spent budget.
        chain = self._chain

        def accounts(answers: Answers) -> dict[str, entries.Spent]:
            said = answers.of(entries.Spent).items()
            return {s: one for s, one in said if s in chain.run.plan.rows and one.training == chain.training}

        def ending(answers: Answers) -> str | None:
            return judgements.after(chain.run, judgements.count(chain, accounts(answers))).stop

        answers = self._collector.ask_all(
            "Account",
            lambda _, proof: messages.Account(proof=proof),
            lambda answers: ending(answers) != "unjudged",
            with_model=True,
        )
        signed = tuple(answers.messages[site].signed for site in accounts(answers))
        falls_back = ending(answers) == "worse" and chain.run.best_snapshot
        self._keeper_client.agree(
            entries.Rejection(spent=signed) if falls_back else entries.Closing(spent=signed)
        )

    def _vectors(self, sites: Iterable[str]) -> Iterable[tuple[str, ring.Words]]:
        return ((site, vector_of(self._keeper_client.upload(site))) for site in sites)
