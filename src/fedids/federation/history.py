"""What happened in each round, read from the coordinator's ledger."""

from contextlib import closing
from pathlib import Path

from fedids.core.records import Record
from fedids.ledger.entries import Head, Outcome, RoundSummary
from fedids.ledger.store import BlockStore


class Measures(Record):
    """The coordinator's own readings, which no keeper signs. `bytes_up` and `bytes_down` are of all sites."""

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
    """Every training's rounds, without the statistics' round 0. A running coordinator is not disturbed."""
    records = []
    with closing(BlockStore(ledger, writable=False)) as store:
        for head, outcome, measured in store.outcomes():
            summary = Outcome.from_bytes(outcome).summary
            if summary and summary.round:
                measures = Measures.from_bytes(measured) if measured else Measures()
                records.append(record_of(Head.from_bytes(head).training, summary, measures))
    return records


def read_objections(ledger: Path, training: int) -> tuple[str, ...]:
    """The members that objected to the model which a training closed with."""
    with closing(BlockStore(ledger, writable=False)) as store:
        said = [
            Outcome.from_bytes(o).judged
            for h, o, _ in store.outcomes()
            if Head.from_bytes(h).training == training
        ]
    return next((judged.objecting for judged in reversed(said) if judged), ())
