"""A reimplementation of RITA 5's beacon score for pairs of addresses, with its default settings.

It is not RITA: that also scores by TLS server name, adds modifiers, and reports long connections and DNS.
"""

from itertools import groupby

import numpy as np
import polars as pl

LOW, MEDIUM = 0.7, 0.9
_LEAST_CONNECTIONS, _BINS = 4, 24


def best_scores(contacts):
    """Return each home host's highest score, over the outside addresses that it called in these 24 hours."""
    window = contacts["start"].min(), contacts["start"].max()
    pairs = (
        contacts.filter("from_home", "unicast", ~pl.col("to_home"), pl.col("dst_ip").is_not_null())
        .group_by("src_ip", "dst_ip")
        .agg(pl.col("start").floor().sort(), pl.col("sent").fill_null(0))
        .filter(pl.col("start").list.n_unique() >= _LEAST_CONNECTIONS)
    )
    best = {}
    for host, _, times, sizes in pairs.iter_rows():
        best[host] = max(best.get(host, 0), score(np.array(times), np.array(sizes), window))
    return best


def score(times, sizes, window):
    gaps, bars = np.diff(np.unique(times)), np.histogram(times, _BINS, (np.floor(window[0]), window[1]))[0]
    coverage = (times[-1] - times[0]) / (window[1] - window[0])
    return np.mean([_evenness(gaps, 1), _evenness(sizes, 0), _histogram(bars), _duration(bars, coverage)])


def _evenness(values, if_tiny):
    """Return the mean of one minus Bowley's skewness and one minus the median deviation over the median."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    skew = (low + high - 2 * middle) / (high - low) if high - low >= 10 and low < middle < high else 0
    spread = max(1 - np.median(np.abs(values - middle)) / middle, 0) if middle >= 1 else if_tiny
    return (1 - abs(skew) + spread) / 2


def _histogram(bars):
    """Score how flat the hours are, or how well two levels fit them."""
    used = bars[bars > 0]
    levels = np.sort(np.bincount((used // np.ceil(0.05 * used.max())).astype(int)))
    two_levels = levels[-2:].sum() / (len(used) - 1) if len(used) >= 11 else 0
    return min(max(1 - bars.std() / bars.mean(), two_levels, 0), 1)


def _duration(bars, coverage):
    longest = max(len(list(run)) for used, run in groupby(np.tile(bars > 0, 2)) if used)
    return min(max(coverage, longest / 12), 1) if (bars > 0).sum() >= 6 else 0
