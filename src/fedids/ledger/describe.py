"""Describing a ledger's blocks in words. Nothing here checks a signature or a contract; `audit` does."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, assert_never

from fedids.core.records import Refused
from fedids.core.text import counted, printable
from fedids.ledger import entries
from fedids.ledger.audit import Audit
from fedids.ledger.contracts.dispatch import read_entry
from fedids.ledger.entries import Block, Head, Outcome, RoundSummary
from fedids.ledger.store import open_to_read

_ENDINGS = {
    "rounds": "at the round limit",
    "tolerance": "when the loss settled",
    "budget": "when the privacy budget ran out",
    "diverged": "because it diverged",
    "worse": "without a model to use, since sites find it clearly worse than one they have",
    "unjudged": "without a model to use, since too few sites have judged it",
    "void": "because its rounds were void",
}


def describe(block: Block) -> str:
    """Describe a block in one line. Parties chose some of its words, so control characters are replaced."""
    head = Head.from_bytes(block.head)
    text = _describe(head, read_entry(head.kind, block.entry), Outcome.from_bytes(block.outcome))
    return printable(text)


def listing(ledger: Path) -> Iterator[dict[str, Any]]:
    """Yield every agreed block as a dictionary of JSON values."""
    with open_to_read(ledger) as store:
        for number in range(store.agreed()):
            block = store.block(number)
            try:
                if block is None:
                    raise Refused("it is missing")
                yield {
                    **Head.from_bytes(block.head).model_dump(mode="json"),
                    "description": describe(block),
                    "pruned": block.pruned,
                    "concluded": Outcome.from_bytes(block.outcome).model_dump(mode="json", exclude_none=True),
                }
            except Refused as error:
                raise Refused(f"{ledger}: block {number} cannot be read: {error}") from None


def describe_audit(audit: Audit) -> str:
    chain, rerun = audit.chain, "" if audit.not_rerun else " and true to its contract"
    lines = [
        f"The ledger is sound: {counted(chain.size, 'block')}, each signed by at least "
        f"{chain.charter.quorum} of {len(chain.charter.keepers)} keepers{rerun}.",
        *audit.caveats,
        f"Federation: {chain.charter.id}",
    ]
    if chain.phase not in ("idle", "closed"):
        ends = f"; the ledger ends in round {chain.round}" if chain.latest else ""
        lines.append(f"Training {chain.training} has not closed{ends}.")
    if audit.model:
        lines.append(f"{audit.model} holds the shared weights of block {audit.model_block}.")
    if audit.model_warning:
        lines.append(audit.model_warning)
    return "\n".join(map(printable, lines))


def _describe(head: Head, entry: entries.Entry, outcome: Outcome) -> str:
    if outcome.summary:
        return _ending(head, outcome.summary)
    match entry:
        case entries.Founding(charter=charter):
            mode = "secure aggregation" if charter.rules.secure else "plain aggregation"
            members = "region" if charter.rules.regions else "site"
            return (
                f"Founded by {_names([party.name for party in entry.sites], members)} and "
                f"{_names(charter.keepers_by_name, 'keeper')}, with {mode}, defence {charter.rules.defence} "
                f"and seed {outcome.seed}"
                + (f", as a region of {charter.parent_charter.id[:12]}" if charter.parent_charter else "")
            )
        case entries.Membership():
            approvers = _names({approval.sender for approval in entry.approvals}, "keeper")
            done = "Enrolled" if entry.action == "enrol" else "Revoked"
            return f"{done} {entry.party.name} (key {entry.party.fingerprint[:12]}), approved by {approvers}"
        case entries.Handover():
            approvers = _names({approval.sender for approval in entry.approvals}, "keeper")
            return (
                f"Handed over to {_names([k.name for k in entry.keepers], 'keeper')}, approved by {approvers}"
            )
        case entries.Upgrade():
            approvers = _names({approval.sender for approval in entry.approvals}, "keeper")
            return (
                f"Upgraded to version {entry.version} of the contracts, with defence {entry.rules.defence}, "
                f"approved by {approvers}"
            )
        case entries.Relay() | entries.Opening() if head.followed and (head.kind == "Relay" or head.usable):
            what = f"{_round(head.round)}: opened" if head.phase == "open" else "Took the final model"
            use = {"stopped": ", to vote on", "closed": ", to hand out"}.get(head.phase, "")
            return f"{what} from the parent's block {head.followed.block}{use}"
        case entries.Opening(settings=settings):
            signers = {approval.sender for approval in entry.approvals}
            privacy = f"epsilon {settings.epsilon:g}" if settings.epsilon else "no differential privacy"
            return (
                f"Training {head.training} opened{' from an earlier model' if entry.warm_start else ''} with "
                f"{counted(len(outcome.weights or ()), 'site')}: {settings.model}, {settings.strategy}, "
                f"up to {counted(settings.rounds, 'round')}, {privacy}"
                + (f"; new settings, approved by {_names(signers, 'keeper')}" if signers else "")
                + _investigation_words(entry.investigation)
            )
        case entries.Commitments():
            return f"{_round(head.round)}: {counted(len(entry.uploads), 'site')} committed"
        case entries.Closing():
            spent = f"; epsilon spent {max(outcome.spent.values()):.3f}" if outcome.spent else ""
            ended = _ENDINGS[head.stop or "rounds"]
            if head.followed and head.stop in ("void", "worse"):
                ended = "with a vote against the model" if head.stop == "worse" else "before the parent's did"
            closed = f"Training {head.training} closed {ended}, with model {(head.model or '')[:12]}"
            return closed + spent + _judged(head, outcome.judged)
        case entries.Rejection():
            offered = f"Offered the best round's model, {(head.model or '')[:12]}, in place of the last"
            return offered + _judged(head, outcome.judged)
        case entries.Relay() | entries.Verdicts() | entries.Aggregation() | entries.Void():
            verdicts = (outcome.verdicts or {}).items()
            excluded = "".join(f"; excluded {site}: {v.reason}" for site, v in verdicts if not v.accepted)
            return f"{_round(head.round)}: {len(outcome.weights or ())} accepted{excluded}"
    assert_never(entry)


def _ending(head: Head, summary: RoundSummary) -> str:
    if summary.void is not None:
        return f"{_round(summary.round)}: void, since {summary.void}"
    text = f"{_round(summary.round)}: summed {len(summary.accepted)}"
    if summary.round and summary.candidate:
        text += f" for candidate {summary.candidate}"
    elif summary.round and not head.followed:
        text += f" into model {(head.model or '')[:12]}"
    if summary.waiting:
        text += f"; {_names(summary.waiting, 'site')} could not be summed without the rest of a group"
    if summary.loss is not None:
        text += f"; loss before {summary.loss:.4f}"
    return text + (f"; epsilon spent {summary.epsilon:.3f}" if summary.epsilon is not None else "")


def _investigation_words(investigation: entries.Investigation | None) -> str:
    if investigation is None:
        return ""
    approvers = _names({approval.sender for approval in investigation.approvals}, "keeper")
    return f"; it investigates training {investigation.training}, as {approvers} approved"


def _judged(head: Head, judged: entries.Judged | None) -> str:
    if judged is None:
        return ""
    text = f"; {_names(judged.objecting, 'site')} of {judged.sites} objected"
    if head.candidates:
        counts = ", ".join(str(count_votes.objections) for count_votes in head.candidates.values())
        text = f"; objections to its {counted(len(head.candidates), 'candidate')}: {counts}"
    if judged.silent:
        text += f"; {_names(judged.silent, 'site')} did not judge it"
    if judged.suspect:
        fate = "is barred from the next training" if head.review.barred else "is a suspect"
        text += f"; only the candidate without {judged.suspect} is good, so it {fate}"
    return text


def _round(number: int) -> str:
    return f"Round {number}" if number else "Statistics"


def _names(names: Collection[str], noun: str) -> str:
    listed = f" ({', '.join(sorted(names))})" if 0 < len(names) <= 10 else ""
    return counted(len(names), noun) + listed
