"""A metrics.json of any size, with made-up figures, for cases that no quick run produces."""

import numpy as np

FAMILIES = ["benign", "dos", "scan", "brute-force", "web-attack"]
KINDS = {"local": 0.8, "federated": 0.97, "personalised": 0.98, "centralised": 0.985}


def figures(random, level):
    def near():
        return float(1 - (1 - level) * random.uniform(0.5, 1.5))

    keys = ("accuracy", "precision", "recall", "f1", "family_accuracy", "macro_f1")
    recall = {family: near() for family in FAMILIES}
    return {"rows": 2000, "false_positive_rate": 1 - near(), "family_recall": recall} | {
        k: near() for k in keys
    }


def one_round(number, names):
    excluded = names[:1] if number > 2 else []
    return {
        "round": number,
        "loss": 1 / number,
        "accuracy": 1 - 0.3 / number,
        "seconds": 0.5,
        "bytes_up": 100_000 * len(names),
        "bytes_down": 150_000 * len(names),
        "excluded": excluded,
        "accepted": len(names) - len(excluded),
        "void": "too few sites answered" if number == 2 else None,
        "trust": {name: 1 / number if name in excluded else 1.0 for name in names},
        "reasons": dict.fromkeys(excluded, "its update points against the others"),
        "epsilon": 0.1 * number,
        "virtual_seconds": 2.0 * number,
    }


def made_up_metrics(names, rounds=12, kinds=KINDS):
    random = np.random.default_rng(0)
    site = {"training_rows": 5000, "validation_rows": 500, "families": {"benign": 4000, "dos": 1000}}
    read = {"paths": ["conn.log"], "format": "zeek", "rows": 7000, "rejected": {"too few fields": 17}}
    read |= {"missing_cells": 4, "unlabelled": 0, "duplicates": 321, "raw_bytes": 9_000_000}
    curve = {"threshold": [0.1, 0.5, 0.9], "precision": [0.6, 0.95, 1.0], "recall": [1.0, 0.96, 0.5]}
    return {
        "models": {
            kind: {
                "all": figures(random, KINDS[kind]),
                "sites": {n: figures(random, KINDS[kind]) for n in names},
            }
            for kind in kinds
        },
        "rounds": [one_round(number, names) for number in range(1, rounds + 1)],
        "attackers": names[:1],
        "privacy": {"epsilon": 1.2, "delta": 1e-5},
        "stopped": "the round limit was reached",
        "setup": {
            "synthetic": True,
            "test": "per-site",
            "split": "20% of each site's rows are held out",
            "seed": 0,
        }
        | {
            "model": "cnn-lstm",
            "axis": "features",
            "strategy": "scaffold",
            "labels": "family",
            "weights": 21_000,
        }
        | {"secure": True, "defence": "sketch", "attack": "backdoor"},
        "data": [{"name": name, "unknown_labels": ["Zorblat"], **read} for name in names],
        "sites": {
            name: site | {"kept": "personalised", "reason": "it knows more families"} for name in names
        },
        "confusion": {kind: {"benign": {"benign": 990, "dos": 10}, "dos": {"dos": 4321}} for kind in kinds},
        "precision_recall": dict.fromkeys(kinds, curve),
        "heterogeneity": {"measure": 0.0321, "gaps": dict.fromkeys(names, 0.0456)},
        "forgetting": {
            "before": figures(random, 0.99),
            "after": figures(random, 0.97),
            "untested": ["exploit"],
        },
        "backdoor_success": 0.043,
    }
