"""The part of a ledger that may be pruned."""

from fedids.ledger.entries import Block, Head, Outcome


def is_bulk(block: Block) -> bool:
    """Whether the block's data is a round's sketches or its sum, or the weights that a region took for it.

    The statistics and an opening's weights are not, since they tie a model file to its training. A region
    has its parent's statistics with round 1.
    """
    head, summary = Head.from_bytes(block.head), Outcome.from_bytes(block.outcome).summary
    if head.kind == "Relay":
        return head.round > 1
    return head.kind in ("Verdicts", "Aggregation") and bool(summary.round if summary else head.round)
