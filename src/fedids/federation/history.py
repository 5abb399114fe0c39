"""What happened in each round, read from the coordinator's ledger."""

from pathlib import Path

from fedids.core.records import Record
from fedids.ledger.entries import Head, Outcome, RoundSummary
from fedids.ledger.store import open_to_read


class Measures(Record):
    """The coordinator's own measurements of a round, which no keeper signs.

    Bytes are totals over all sites.
    """

    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    largest_upload: int = 0
    keeper_bytes: int = 0


class RoundRecord(RoundSummary, Measures):
    training: int


def record_of(training: int, summary: RoundSummary, measures: Measures) -> RoundRecord:
    return RoundRecord(training=training, **dict(summary), **dict(measures))


def read_rounds(ledger: Path) -> list[RoundRecord]:
    """Read every training's rounds, except round 0. This does not disturb a running coordinator."""
    records = []
    with open_to_read(ledger) as store:
        for head, outcome, measured in store.outcomes():
            summary = Outcome.from_bytes(outcome).summary
            if summary and summary.round:
                measures = Measures.from_bytes(measured) if measured else Measures()
                records.append(record_of(Head.from_bytes(head).training, summary, measures))
    return records


def read_objections(ledger: Path, training: int) -> tuple[str, ...]:
    """Return the members that objected to the model that a training closed with."""
    with open_to_read(ledger) as store:
        said = [
            Outcome.from_bytes(outcome).judged
            for head, outcome, _ in store.outcomes()
            if Head.from_bytes(head).training == training
        ]
    return next((judged.objecting for judged in reversed(said) if judged), ())
