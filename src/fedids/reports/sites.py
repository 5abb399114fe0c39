"""A run's figures, site by site."""

from dataclasses import dataclass

from fedids.models.model import BENIGN
from fedids.reports import charts
from fedids.reports.charts import KIND_COLOURS, Chart, Line, Series
from fedids.reports.wording import Metrics, kinds_in

_MOST_DOT_ROWS = 20


@dataclass(frozen=True)
class SiteResult:
    name: str
    details: Metrics
    models: dict[str, Metrics]

    def figure(self, kind: str, key: str = "accuracy") -> float | None:
        return self.models.get(kind, {}).get(key)

    def recall(self, kind: str, family: str) -> float | None:
        recall: float | None = self.models.get(kind, {}).get("family_recall", {}).get(family)
        return recall

    def caught(self, kind: str) -> float | None:
        return caught_by(self.models.get(kind, {}))

    def false_alarms(self, kind: str) -> float | None:
        return false_alarms_of(self.models.get(kind, {}))

    @property
    def gain(self) -> float | None:
        """The accuracy of the model that the site ends with, less that of training alone."""
        alone, joined = self.figure("local"), self.figure(joined_kind(self.models))
        return None if alone is None or joined is None else joined - alone


def caught_by(model: Metrics) -> float | None:
    """Return a model's recall, or None if the test rows have no attack. There metrics.json holds 0."""
    return float(model["recall"]) if model.get("family_recall", {}).keys() - {BENIGN} else None


def false_alarms_of(model: Metrics) -> float | None:
    return float(model["false_positive_rate"]) if BENIGN in model.get("family_recall", {}) else None


def joined_kind(models: Metrics) -> str:
    return "personalised" if models.get("personalised") else "federated"


def site_results(metrics: Metrics) -> list[SiteResult]:
    tested = {kind: metrics["models"][kind].get("sites") or {} for kind in kinds_in(metrics)}
    return [
        SiteResult(name, details, {kind: sites[name] for kind, sites in tested.items() if sites.get(name)})
        for name, details in metrics["sites"].items()
    ]


def gain_in_words(gain: Metrics) -> str:
    from fedids.detection.model.gain import Gain  # it loads much of the detector

    return " ".join(Gain(**gain).sentences())


def added_at(metrics: Metrics, most: int) -> dict[str, str]:
    """Say, for each site with logs that took the shared model, what it adds to the behaviours there."""
    objectors = metrics.get("objections") or {}
    gains = [(name, site["gain"]) for name, site in metrics["sites"].items() if site.get("gain")]
    gains = [(name, gain) for name, gain in gains if name not in objectors]
    added = {name: gain_in_words(gain) for name, gain in gains[:most]}
    if rest := len(gains) - len(added):
        added[f"{rest:,} more"] = "metrics.json has every site's figures."
    return added


def as_given(metrics: Metrics) -> Metrics:
    """If a run's model was withheld, drop the figures of what sites would have kept or gained with it."""
    if metrics.get("usable", True):
        return metrics
    trimmed = {
        key: {kind: figures for kind, figures in metrics[key].items() if kind != "personalised"}
        for key in ("models", "confusion", "precision_recall")
    }
    nothing = {"gain": None, "kept": None, "reason": None}
    return {**metrics, **trimmed, "sites": {name: site | nothing for name, site in metrics["sites"].items()}}


def worst_off(sites: list[SiteResult], most: int) -> list[SiteResult]:
    """Return all sites in order or, if there are more than `most`, those that gained least."""
    return sites if len(sites) <= most else sorted(sites, key=lambda site: site.gain or 0)[:most]


def kinds_at(sites: list[SiteResult]) -> list[str]:
    return [kind for kind in KIND_COLOURS if any(kind in site.models for site in sites)]


def comparison(sites: list[SiteResult], key: str, title: str) -> Chart | None:
    sites = [site for site in sites if site.models]
    if not sites:
        return None
    kinds = kinds_at(sites)
    if len(sites) <= _MOST_DOT_ROWS:
        series = [
            Series(kind, KIND_COLOURS[kind], [site.figure(kind, key) for site in sites]) for kind in kinds
        ]
        return charts.dots(title, [site.name for site in sites], series)
    before, after = "local" if "local" in kinds else "federated", joined_kind(dict.fromkeys(kinds, True))
    both = [site.models for site in sites if before in site.models and after in site.models]
    if before == after or not both:
        return None
    x, y = (tuple(models[kind][key] for models in both) for kind in (before, after))
    return charts.against_diagonal(
        f"{title}, a dot a site", before, after, Line(after, KIND_COLOURS[after], x, y)
    )
