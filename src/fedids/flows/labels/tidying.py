"""Normalises the labels that data sets' authors wrote."""

import polars as pl

BENIGN_WORDS = (
    "benign",
    "benigntraffic",
    "normal",
    "0",
    "false",
    "no",
    "negative",
    "good",
    "clean",
    "legit",
    "legitimate",
    "noattack",
    "nonattack",
    "notattack",
    "nonmalicious",
    "notmalicious",
)
PLAIN_ATTACK_WORDS = (
    "attack",
    "malicious",
    "anomaly",
    "anomalous",
    "abnormal",
    "intrusion",
    "1",
    "true",
    "yes",
    "positive",
    "bad",
)
UNLABELLED = (
    r"(?i)^(|-+|\?|\(empty\)|<?none>?|null|nan|#?n/?a|unknown|unlabell?ed|no ?label|needmanuallabel|cic"
    r"|((from|to)-)?background.*)$"
)


def tidy(label: pl.Expr) -> pl.Expr:
    """Normalise a label's spaces, dashes and punctuation. A placeholder such as "unknown" becomes null."""
    text = (
        label.str.replace_all(r"\s*(ï¿½|Â?[\x{96}\x{2013}\x{2014}]|\x{fffd})+\s*", " - ")
        .str.normalize("NFKC")
        .str.replace_all(r"\s+", " ")
        .str.strip_chars(" '")
        .str.replace(r"^(-?\d+)[.,]0+$|^(\w+)\.$|^flow=", "$1$2")
    )
    return pl.when(~text.str.contains(UNLABELLED)).then(text)


def most_specific(label: pl.Expr, detail: pl.Expr) -> pl.Expr:
    """Combine two tidy labels.

    `label` decides between benign and attack, and `detail` may name the attack.
    """
    verdict, name = label.str.to_lowercase(), detail.str.to_lowercase()
    named = ~name.is_in([*BENIGN_WORDS, *PLAIN_ATTACK_WORDS]) & ~name.str.contains(r"^-?\d+$|^from.benign")
    agrees = verdict.is_in(["0", "false"]) & name.is_in(["benign", "normal"])
    return pl.when((verdict.is_in(PLAIN_ATTACK_WORDS) & named) | agrees).then(detail).otherwise(label)
