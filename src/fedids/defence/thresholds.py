"""Every threshold of the sketch defence. The ledger records them all, and audits use the recorded values."""

from typing import Annotated

from pydantic import Field

from fedids.core.records import Record

Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Cosine = Annotated[float, Field(ge=-1, le=1)]
Count = Annotated[int, Field(ge=1)]


class Screening(Record):
    """Norms and biases are in reference norms: about what an honest site sends with everything to learn.

    A spread is the median absolute deviation among the sites. docs/defence.md has the formulas.
    """

    # Statistics.
    momentum_one_in: Count = 8  # the momentum probe follows the fastest of every so many weights
    block_ratio: float = Field(default=4.0, ge=1)  # the most that a block may usually outgrow the first
    most_excused: float = Field(default=10.0, ge=1)  # by a site's claimed number of rows
    fewest_to_exclude: Count = 4  # among fewer, an exclusion voids the round and the same update comes again
    fewest_to_compare: Count = 6  # fewer sites give no idea of how much honest ones differ
    negligible_norm: Positive = 0.13

    # Reputation.
    barred_below: Share = 0.2
    readmitted_at: Share = 0.6
    recovery: Share = 0.1  # for each update that passes, divided by the number of times barred
    mild_penalty: Share = 0.5  # the share of its trust that a site keeps
    severe_penalty: Share = 0.1
    norm_memory: Count = 2  # the weight of a running mean's past, against 1 for the newest update
    bias_memory: Count = 3

    # The norm check.
    norm_ratio: float = Field(default=3.3, gt=1)  # an update's norm over the usual one
    largest_norm: Positive = 1.75  # of an honest update
    barred_share: Share = 0.7  # of the allowance, for a site that this check barred
    reversed_usual_share: Share = 0.5  # of the allowance, for an update that points backwards
    reversed_own_share: Share = 0.75
    reversed_cosine: Cosine = -0.2  # to the other updates, below which a first one points backwards

    # The balance and momentum checks.
    imbalance_limit: Positive = 0.02
    balance_margin: Positive = 10.0
    opposed_cosine: Cosine = -0.75

    # The outlier check, on first updates.
    outlier_ratio: float = Field(default=1.7, gt=1, alias="dissent_ratio")
    agreement_radius: Positive = 0.26  # over the centre's norm
    outlier_radius: Positive = 0.34
    alike_cosine: Cosine = 0.77
    outlier_bias: Positive = 0.075
    barred_outlier_ratio: Positive = 1.15

    # The benign-bias check.
    bias_limit: Positive = Field(default=0.4, alias="lean_limit")
    bias_spreads: Positive = 5.5
    bias_updates: Count = 3
    barred_spreads: Positive = 2.0
    settling_updates: Count = 16  # after these the model fits an honest site, whose updates are then short
    settled_norm: Positive = 0.27
    lasting_bias_share: Positive = 0.35
    lasting_norm_ratio: float = Field(default=1.2, ge=0)  # over the median site's running mean
    few_attacks_norm_ratio: Positive = 1.1
    few_attacks_bias: Positive = 0.02
    attacks_only_bias: float = -0.01
    attacker_one_in: Count = 3  # the largest share of sites that is assumed to attack
    scarce_norm_ratio: Positive = 2.5

    # The drift check.
    drift_ratio: Positive = 1.5  # times the bias limit
    drift_spreads: Positive = 4.0
