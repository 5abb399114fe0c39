"""The experiments of Aiyyer et al., in which three different data sets are three sites."""

from fedids.simulation.papers.reproduction import Experiment, Paper, Row, Runs, figure

_SITES = {"cicids2017": "CICIDS2017", "unsw-nb15": "UNSW-NB15", "nsl-kdd": "NSL-KDD"}
_FIGURES = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1"}
_REPORTED_LOCAL = {
    "cicids2017": ("67%", "69%", "75%", "89%"),
    "unsw-nb15": ("96%", "97%", "96%", "96%"),
    "nsl-kdd": ("97%", "93%", "90%", "89%"),
}
_REPORTED_AT_SITES = {"cicids2017": "87%", "unsw-nb15": "88%", "nsl-kdd": "86%"}
_REPORTED_GLOBAL = ("87%", "86%", "86%", "85%")


def _megabytes(runs: Runs, direction: str) -> float:
    return float(sum(entry[direction] for entry in runs["sites"]["rounds"]) / 1e6)


def _gap(site: str) -> Row:
    return Row(
        f"gap at {_SITES[site]}", None, lambda runs: runs["sites"]["heterogeneity"]["gaps"][site], "fraction"
    )


PAPER = Paper(
    name="heterogeneous",
    citation="Aiyyer, Manjula Devi, Chaudhary and Sownesh: Federated Intrusion Detection Framework for "
    "Heterogeneous Network Traffic Using Multi-Client Deep Learning Aggregation",
    cases={"iid": Experiment(("nsl-kdd",), {"data.sites": 3}), "sites": Experiment(tuple(_SITES))},
    tables={
        "IID baseline: NSL-KDD dealt out to three sites": [
            Row(f"{kind} {label}", None, figure("iid", kind, name))
            for kind in ("federated", "centralised")
            for name, label in _FIGURES.items()
        ],
        "Local models": [
            *(
                Row(f"{_SITES[site]} {label}", value, figure("sites", "local", name, site))
                for site, values in _REPORTED_LOCAL.items()
                for (name, label), value in zip(_FIGURES.items(), values, strict=True)
            ),
            Row("weighted accuracy", "80%", figure("sites", "local", "accuracy")),
        ],
        "Global model": [
            *(
                Row(f"{_SITES[site]} accuracy", value, figure("sites", "federated", "accuracy", site))
                for site, value in _REPORTED_AT_SITES.items()
            ),
            *(
                Row(f"weighted {label}", value, figure("sites", "federated", name))
                for (name, label), value in zip(_FIGURES.items(), _REPORTED_GLOBAL, strict=True)
            ),
            Row("weighted accuracy, personalised", None, figure("sites", "personalised", "accuracy")),
        ],
        "Heterogeneity, as a difference of losses": [
            Row("measure", None, lambda runs: runs["sites"]["heterogeneity"]["measure"], "fraction"),
            *map(_gap, _SITES),
        ],
        "Traffic": [
            Row("rounds", "10", lambda runs: len(runs["sites"]["rounds"]), "whole"),
            Row("weights", "10,000", lambda runs: runs["sites"]["setup"]["weights"], "whole"),
            Row("MB uploaded", "1.2", lambda runs: _megabytes(runs, "bytes_up"), "number"),
            Row("MB downloaded", None, lambda runs: _megabytes(runs, "bytes_down"), "number"),
            Row(
                "MB of raw data",
                "1,370",
                lambda runs: sum(entry["raw_bytes"] for entry in runs["sites"]["data"]) / 1e6,
                "number",
            ),
        ],
    },
    curves={"sites": "Three data sets", "iid": "IID baseline"},
    choices=(
        "The paper does not say how it projects to a common width. Here the inputs are the union of the "
        "sites' columns, and each input's weights are averaged over the sites that have it.",
        "It names no data set for the IID baseline, and gives no loss tolerance. We use NSL-KDD and 0.0001.",
        "Nominal columns are hashed into 24 inputs each, not one-hot, so that no site lists its values. A "
        "NaN or infinite cell counts as missing, and its row is kept. The sigmoid is a softmax over two "
        "classes.",
        "A tenth of each site's training rows is kept for validation, and gives the convergence curves.",
        "Local and centralised models get as many steps as the federation, with Adam on a falling rate.",
        "The paper's local CICIDS2017 row is inconsistent: precision 69% and recall 75% cannot give F1 89%.",
        "Its traffic is for a round figure of 10,000 weights. Ours counts every byte of every message.",
    ),
    quick_rounds=10,
)
