"""A model's description and its evaluation, as terminal text."""

from collections.abc import Mapping
from typing import Any

from fedids.core.text import printable
from fedids.models.model import Model

_FIGURES = {
    "accuracy": "accuracy (benign or attack)",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "false_positive_rate": "false positive rate",
    "family_accuracy": "family accuracy",
    "macro_f1": "macro F1",
}


def describe_evaluation(figures: Mapping[str, Any]) -> str:
    lines = [f"{'labelled rows':<30}{figures['rows']:>9,}"]
    lines += [
        f"{name + ' rows, left out':<30}{figures[name]:>9,}"
        for name in ("unlabelled", "rejected")
        if figures[name]
    ]
    lines += [f"{title:<30}{figures[name]:>9.2%}" for name, title in _FIGURES.items()]
    lines += ["", f"{'family':<21}{'rows':>9}{'recall':>9}{'flagged':>9}"]
    for family, recall in figures["family_recall"].items():
        answers = figures["confusion"][family]
        rows = sum(answers.values())
        lines.append(
            f"{printable(family):<21}{rows:>9,}{recall:>9.1%}{1 - answers.get('benign', 0) / rows:>9.1%}"
        )
    if figures["unknown_labels"]:
        lines += [
            "",
            "Unknown labels, counted as attacks: " + printable(", ".join(figures["unknown_labels"][:20])),
        ]
    return "\n".join(lines)


def model_facts(model: Model) -> dict[str, Any]:
    return {
        "hash": model.hash,
        "ledger_hash": model.notes.get("ledger", {}).get("shared_model"),
        "network": model.architecture.kind,
        "hidden": list(model.architecture.hidden),
        "weights": model.architecture.size,
        "trees": sum(len(stage.forest.outputs) for stage in model.trees),
        "candidates": int(model.ensemble.admitted.sum()) if model.ensemble else 1,
        "labels": model.labels,
        "classes": list(model.classes),
        "trained_on": model.trained_on or [],
        "formats": sorted(
            {f.format for f in model.features if f.format and any(f.name in s for s in model.sensors)}
        ),
        "features": [feature.name for feature in model.features],
        "calibrated": "calibration" in model.notes,
    }


def describe_model(model: Model) -> str:
    facts = {**model_facts(model), "features": len(model.features)}
    facts["trained_on"] = model.trained_on or "not recorded"
    if facts["ledger_hash"]:
        facts["ledger_hash"] += ", of the shared weights alone. The hash above covers the whole file."
    else:
        del facts["ledger_hash"]
    shown = {
        name: ", ".join(map(str, fact)) if isinstance(fact, list) else str(fact)
        for name, fact in facts.items()
    }
    return "\n".join(f"{name.replace('_', ' '):<12}{printable(fact)}" for name, fact in shown.items())
