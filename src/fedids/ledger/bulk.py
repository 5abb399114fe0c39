"""The part of a ledger that may be pruned."""

from fedids.ledger.entries import Block, Head, Outcome


def is_bulk(block: Block) -> bool:
    """Whether the block's data is a round's sketches or its sum.

    The statistics of round 0 and an opening's weights are not: they tie a model file to its training.
    """
    head, summary = Head.from_bytes(block.head), Outcome.from_bytes(block.outcome).summary
    return head.kind in ("Verdicts", "Aggregation") and bool(summary.round if summary else head.round)
