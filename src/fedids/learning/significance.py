"""Tests whether a site's rows are enough evidence that one model is better than another."""

# A site can teach itself a family that it has this many rows of.
FAMILIAR_ROWS = 20
# A p-value below HINT suggests that one model is better than another, and one below PROOF settles it.
HINT, PROOF = 0.2, 0.01


def sign_test(wins: int, losses: int) -> float:
    """Return McNemar's exact two-sided p-value, or 1 if the wins are not the majority."""
    if wins <= losses:
        return 1.0
    ways, total = 1, 0
    for count in range(losses + 1):
        total += ways
        ways = ways * (wins + losses - count) // (count + 1)
    return float(total / 2 ** (wins + losses - 1))
