"""The experiments of Kum et al. (FL-DSF), in which ten sites are alike, hold different classes, or include a
poisoner.
"""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from fedids.simulation.papers.reproduction import Experiment, Paper, Row, Runs, figure

_DATA = {"cicids2017": "CICIDS2017", "nsl-kdd": "NSL-KDD"}
_POISONED = {"attack.name": "sign-flip", "baselines": False, "personalisation": "off"}
_CASES: dict[str, dict[str, Any]] = {
    "iid": {},
    "label": {"partition": "label"},
    "poisoned": _POISONED,
    "undefended": {**_POISONED, "defence": "none"},
}
_TITLES = {"iid": "IID", "label": "each site has some classes", "poisoned": "one site poisons"}
_KINDS = {"local": "local", "centralised": "centralised", "federated": "FL-DSF"}
_FIGURES = {"family_accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1"}
# The paper reports the four figures, and then MB and seconds a round.
_REPORTED = {
    "cicids2017": {
        "local": ("87.6%", "86%", "84%", "85%", "0", "2.1"),
        "centralised": ("95.8%", "96%", "95%", "95%", "42.3", "4.8"),
        "federated": ("94.9%", "95%", "94%", "94%", "6.4", "3.1"),
    },
    "nsl-kdd": {
        "local": ("83.1%", "82%", "80%", "81%", "0", "1.8"),
        "centralised": ("91.7%", "91%", "90%", "90%", "36.7", "4.1"),
        "federated": ("90.8%", "90%", "89%", "89%", "5.2", "2.7"),
    },
}


def _megabytes(case: str, kind: str) -> Callable[[Runs], float]:
    def measure(runs: Runs) -> float:
        run = runs[case]
        sent = {
            "local": 0.0,
            "centralised": run["data"][0]["raw_bytes"],
            "federated": fmean(entry["bytes_up"] + entry["bytes_down"] for entry in run["rounds"]),
        }
        return float(sent[kind] / 1e6)

    return measure


def _seconds(case: str, kind: str) -> Callable[[Runs], float]:
    def measure(runs: Runs) -> float:
        rounds = runs[case]["rounds"]
        if kind == "federated":
            return fmean(entry["seconds"] for entry in rounds)
        return float(runs[case]["baseline_seconds"][kind] / len(rounds))

    return measure


def _rows(data: str, case: str) -> Iterator[Row]:
    for kind, label in _KINDS.items():
        # A poisoner reaches neither baseline, so they are those of the same partition without it.
        run = f"{data}-{'iid' if case == 'poisoned' and kind != 'federated' else case}"
        *quality, megabytes, seconds = (None,) * 6 if case == "poisoned" else _REPORTED[data][kind]
        for (name, heading), value in zip(_FIGURES.items(), quality, strict=True):
            yield Row(f"{label} {heading}", value, figure(run, kind, name))
        sent = "MB, once" if kind == "centralised" else "MB a round"
        yield Row(f"{label} {sent}", megabytes, _megabytes(run, kind), "number")
        yield Row(f"{label} seconds a round", seconds, _seconds(run, kind), "number")


def _cost(data: str, case: str, name: str, reported: str) -> Row:
    clean, harder = (figure(f"{data}-{run}", "federated", "family_accuracy") for run in ("iid", case))
    return Row(f"{_DATA[data]}: {name}", reported, lambda runs: 100 * (clean(runs) - harder(runs)), "number")


PAPER = Paper(
    name="ngn",
    citation="Kum, Atongnchong, Amaechi, Tonye and Mbarika: Federated Learning for Distributed NGN Security. "
    "Case Study: Camtel NGN Security",
    cases={
        f"{data}-{case}": Experiment((data,), settings) for data in _DATA for case, settings in _CASES.items()
    },
    tables={
        **{
            f"{_DATA[data]}, {title}": list(_rows(data, case))
            for data in _DATA
            for case, title in _TITLES.items()
        },
        "Points of accuracy lost, against the IID case": [
            row
            for data in _DATA
            for row in (
                _cost(data, "label", "class skew", "2 to 3"),
                _cost(data, "poisoned", "poisoning", "1.2"),
                _cost(data, "undefended", "poisoning, undefended", "8.5"),
            )
        ],
    },
    curves={
        f"{data}-{case}": f"{_DATA[data]}, {_TITLES[case]}" for data in _DATA for case in ("iid", "label")
    },
    choices=(
        "The paper does not say which case its tables show, so they stand beside both the IID and the "
        "skewed one.",
        "Accuracy is over attack families. Precision, recall and F1 are for benign against attack.",
        "It names no split of NSL-KDD. KDDTrain+ and KDDTest+ are pooled and split at random.",
        "It gives no layer sizes. The CNN-LSTM has 32 channels, 32 units and 8 steps, on 32 principal "
        "components. These tables have no addresses or times, so it runs along the feature axis.",
        "It gives no noise level, so neither column adds noise. Set epsilon in a copy of the config to add "
        "it.",
        "With class skew, each site has benign traffic and one attack family.",
        "It names no attack and no contract rules. One IID site flips and enlarges its update, and both "
        "columns use our secure aggregation, screening and ledger.",
        "Local and centralised models get as many steps as the federation, with Adam on a falling rate. "
        "Their seconds are for a round's share of those steps, in one thread, and local ones are summed "
        "over the sites.",
        "MB a round counts what all sites send and receive. Centralised training sends the raw files once.",
    ),
    quick_rounds=4,
)
