"""When the sites' votes keep a model from being handed out."""

CLEARLY = 0.03  # of accuracy


def is_withheld(against: int, sites: int, fall: float) -> bool:
    """`fall` is from the best round's accuracy to the last one's, by the summed counts.

    A model that has lost one family is worse only at the sites that hold it. So two sites are enough where
    the counts bear them out. One is not, since it can forge the counts too.
    """
    return 2 * against > sites or (against >= 2 and fall > CLEARLY)
