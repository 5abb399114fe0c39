"""What the report and the console open with: whether a training worked, and what needs attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fedids.core.text import counted, listed
from fedids.models.metrics import LEAST_SKILL
from fedids.models.model import BENIGN
from fedids.reports import judgements, regions, rounds
from fedids.reports.overview import Overview
from fedids.reports.sites import (
    SiteResult,
    added_at,
    caught_by,
    false_alarms_of,
    joined_kind,
    site_results,
    worst_off,
)
from fedids.reports.wording import Metrics, kinds_in, per_10_000, percent, sentence

_FEW_CAUGHT, _MANY_FALSE_ALARMS, _FAMILY_MISSED = 0.8, 0.02, 0.5
# Accuracy differs by about this much between seeds.
_CLEARLY_WORSE = 0.01
# A loss of half as much again as its lowest, and by a margin, is no noise.
_LOSS_FACTOR, _LOSS_MARGIN = 1.5, 0.1
_MOST_SITES = 40
_MOST_NAMED = 3

_WEAK = "The training finished, but its model is weak."
_WORSE = "The training finished, but its model got worse."
_UNKNOWN = "The training finished, but whether its model learned anything is not known."

_FAILURES = {
    "diverged": "The training diverged",
    "void": "The training was stopped by void rounds",
    "worse": "The training ended with objections from its sites",
    "unjudged": "The training ended with too few of its sites' judgements",
}


@dataclass(frozen=True)
class Conclusion:
    """A verdict on a training in words.

    The figures of `sites` are for the `kind` of model that they end with.
    """

    tone: Literal["good", "warn", "bad", ""]
    headline: str
    facts: Sequence[str] = ()
    attention: Sequence[str] = ()
    sites: Sequence[SiteResult] = ()
    more_sites: int = 0
    kind: str = "federated"
    added: Mapping[str, str] = field(default_factory=dict)


def conclusion_of(metrics: Metrics, overview: Overview | None = None) -> Conclusion:
    """Conclude from a finished run's figures, unless the `overview` of its ledger casts doubt on them."""
    if overview and (doubt := doubt_of(overview, finished=True)):
        return doubt
    bars = _about_bars(overview) if overview else []
    attention = [*judgements.sentences(metrics), *bars, *_about_rounds(metrics["rounds"])]
    attention += _about_attack(metrics)
    if not metrics.get("usable", True):
        found = _of_withheld(metrics, attention)
    elif joined_kind(metrics["models"]) in kinds_in(metrics):
        found = replace(_of_figures(metrics, attention), added=added_at(metrics, _MOST_SITES))
    else:
        found = replace(_of_agreement(metrics, attention), added=added_at(metrics, _MOST_SITES))
    if found.tone == "bad" and metrics["setup"]["defence"] == "none":
        undefended = "The defence was off, so a single site could ruin the model."
        found = replace(found, attention=[*found.attention, undefended])
    return found


def doubt_of(overview: Overview, *, finished: bool) -> Conclusion | None:
    """Return a conclusion if the ledger is damaged, or if it ends early though the run has `finished`."""
    if overview.damage:
        headline = "The ledger is damaged, so how the training went cannot be told from it."
        return Conclusion("bad", headline, [sentence(overview.damage)])
    if finished and not (overview.head and overview.head.kind == "Closing"):
        facts = [
            f"The run finished, yet its ledger ends before block {overview.integrity.size}, with the "
            "training still open.",
            "Put a copy that passes the audit in its place.",
        ]
        return Conclusion("bad", "The ledger has been cut short.", facts)
    return None


def _of_withheld(metrics: Metrics, attention: Sequence[str]) -> Conclusion:
    facts = [sentence(metrics["stopped"]), "Every site goes on with what it had, so none has gained or lost."]
    if shared := metrics["models"].get("federated"):
        facts.append(sentence(_quality(shared["all"], "the model that was withheld")))
    return Conclusion("bad", "It did not work: the sites were given no model.", facts, attention)


def _of_figures(metrics: Metrics, attention: Sequence[str]) -> Conclusion:
    overall = {kind: metrics["models"][kind]["all"] for kind in kinds_in(metrics)}
    kind = joined_kind(overall)
    shared, kept = overall.get("federated", overall[kind]), overall[kind]
    # Without personalisation, the figures of a site that objected are of a model that it did not take.
    untaken = (metrics.get("objections") or {}) if kind == "federated" else {}
    sites = [site for site in site_results(metrics) if site.models and site.name not in untaken]
    shown = worst_off(sites, _MOST_SITES)
    facts = [f"On flows kept out of training, {_quality(kept, 'the model that a site ends with')}."]
    if metrics.get("model_labelled"):
        facts.append("That is at the sites with labels of their own. The others' rows are model-labelled.")
    if alone := overall.get("local"):
        facts.append(sentence(_quality(alone, "a site's model trained alone")))
    attention = [*_about_quality(kept, metrics["confusion"].get(kind, {}), sites), *attention]
    tone: Literal["good", "warn", "bad"] = "warn" if attention else "good"
    headline = f"It worked{_with_points(attention)}."
    if _is_guessing(caught_by(shared), false_alarms_of(shared)):
        tone, headline = "bad", "It did not work: the shared model is little better than guessing."
        facts.insert(0, sentence(_quality(shared, "the shared model")))
    elif alone and kept["accuracy"] < alone["accuracy"] - _CLEARLY_WORSE:
        tone, headline = "bad", "Joining did not pay: the sites did better alone."
    elif _weaknesses(kept):
        headline = _WEAK
    elif None in (caught_by(shared), false_alarms_of(shared)):
        tone, headline = "warn", _UNKNOWN
        facts.append("To tell, test it on both attacks and harmless flows.")
    return Conclusion(tone, headline, facts, attention, shown, len(sites) - len(shown), kind)


def _of_agreement(metrics: Metrics, attention: Sequence[str]) -> Conclusion:
    """Conclude for a run without test labels, by whether the model has learned the sites' own labels."""
    if metrics.get("model_labelled"):
        about = "The sites' rows are model-labelled, by the behaviour detectors, and give no accuracy."
        labeller = "the detectors"
    else:
        about = "No test flows had labels, so what the model catches is not known."
        labeller = "the sites' labels"
    counts = metrics.get("agreement")
    if _loss_rose(metrics["rounds"]):
        return Conclusion("bad", _WORSE, [about], attention)
    if not (counts and counts["attacks"] and counts["harmless"]):
        lacking = ["The flows kept out of training lack either attacks or harmless ones."] if counts else []
        return Conclusion("warn", _UNKNOWN, [about, *lacking], attention)
    caught, false_alarms = (counts[f"{kind}_flagged"] / counts[kind] for kind in ("attacks", "harmless"))
    facts = [
        f"On flows kept out of training, it flags {counts['attacks_flagged']:,} of the {counts['attacks']:,} "
        f"that {labeller} call attacks, and {counts['harmless_flagged']:,} of the "
        f"{counts['harmless']:,} others.",
        about,
    ]
    if _is_guessing(caught, false_alarms):
        facts.append("Train it for more rounds, or on logs that hold more attacks.")
        return Conclusion("bad", "It did not work: the model has learned next to nothing.", facts, attention)
    if caught < _FEW_CAUGHT or false_alarms > _MANY_FALSE_ALARMS:
        return Conclusion("warn", _WEAK, facts, attention)
    headline = f"The model has learned to tell what {labeller} call attacks{_with_points(attention)}."
    return Conclusion("warn" if attention else "good", headline, facts, attention)


def conclusion_of_training(overview: Overview) -> Conclusion:
    """Conclude from the latest training on a ledger. That has no test figures, so it is never called good."""
    history, head = overview.history, overview.head
    attention, facts = [*_about_bars(overview), *_about_rounds(history)], []
    if last := next((entry for entry in reversed(history) if entry["accuracy"] is not None), None):
        facts.append(
            f"After round {last['round']}, the last measured, the model agreed with the sites' own labels on "
            f"{percent(last['accuracy'], 1)} of held-out flows. Where attacks are rare, a model that flags "
            "nothing agrees nearly as often."
        )
    if head and head.stop in _FAILURES:
        return Conclusion("bad", f"{_FAILURES[head.stop]}, and gave the sites no model.", facts, attention)
    if not (head and head.stop):
        return Conclusion("warn" if attention else "", "The training is under way.", facts, attention)
    facts.append(
        "What it catches, and its false alarms, are measured at each site, on the Models page there."
    )
    if _loss_rose(history):
        return Conclusion("bad", _WORSE, facts, attention)
    headline = (
        f"The training finished{_with_points(attention)}. Only the sites can tell what its model learned."
    )
    return Conclusion("warn" if attention else "", headline, facts, attention)


def _with_points(attention: Sequence[str]) -> str:
    return ", with points that need attention" if attention else ""


def _quality(model: Metrics, subject: str) -> str:
    caught, false_alarms = caught_by(model), false_alarms_of(model)
    parts = [
        "met no attack" if caught is None else f"catches {percent(caught, 1)} of attack flows",
        "met no harmless flow"
        if false_alarms is None
        else f"wrongly flags {per_10_000(false_alarms)} in 10,000 harmless ones",
    ]
    return f"{subject} {', and '.join(parts)}"


def _is_guessing(caught: float | None, false_alarms: float | None) -> bool:
    return (1 if caught is None else caught) - (false_alarms or 0) < LEAST_SKILL


def _weaknesses(model: Metrics) -> list[str]:
    caught, false_alarms, found = caught_by(model), false_alarms_of(model), []
    if caught is not None and caught < _FEW_CAUGHT:
        found.append(f"{percent(1 - caught, 0)} of attack flows are missed.")
    if false_alarms is not None and false_alarms > _MANY_FALSE_ALARMS:
        found.append(f"{percent(false_alarms, 1)} of harmless flows are flagged. Calibrate it before use.")
    return found


def _about_quality(model: Metrics, confusion: Metrics, sites: Sequence[SiteResult]) -> list[str]:
    found = _weaknesses(model)
    passed = {family: said.get(BENIGN, 0) / sum(said.values()) for family, said in confusion.items()}
    if missed := [family for family, share in passed.items() if family != BENIGN and share > _FAMILY_MISSED]:
        found.append(f"Most flows of {listed(missed)} pass as harmless.")
    if worse := [site.name for site in sites if (site.gain or 0) < -_CLEARLY_WORSE]:
        found.append(f"{counted(len(worse), 'site')} did better alone: {listed(worse)}.")
    return found


def _loss_rose(history: Sequence[Metrics]) -> str | None:
    losses = [entry["loss"] for entry in rounds.since_restart(history) if entry["loss"] is not None]
    if losses and losses[-1] > _LOSS_FACTOR * min(losses) + _LOSS_MARGIN:
        return (
            f"The model's error, or loss, rose from {min(losses):.3g} to {losses[-1]:.3g}. "
            "A site may be poisoning it, or the learning rate is too high."
        )
    return None


def _about_bars(overview: Overview) -> list[str]:
    found = [f"{site.name}: {site.bar}." for site in overview.barred[:_MOST_NAMED]]
    if more := [site.name for site in overview.barred[_MOST_NAMED:]]:
        found.append(f"Barred too: {listed(more)}.")
    return found


def _about_rounds(history: Sequence[Metrics]) -> list[str]:
    found, of_all = list(filter(None, [_loss_rose(history)])), f"of {counted(len(history), 'round')}"
    excluded = rounds.exclusions(history)
    for one in excluded[:_MOST_NAMED]:
        found.append(
            f"The update of {one.site} was left out of {len(one.rounds)} {of_all}: {one.last_reason}."
        )
    if more := [one.site for one in excluded[_MOST_NAMED:]]:
        found.append(f"Updates of {listed(more)} were left out too.")
    if void := [entry["void"] for entry in history if entry["void"]]:
        found.append(f"{len(void)} {of_all} could not be completed. The last: {void[-1]}.")
    return found


def _about_attack(metrics: Metrics) -> list[str]:
    found = []
    if missed := regions.attackers_never_excluded(metrics):
        found.append(f"The defence never stopped the simulated attack of {listed(missed)}.")
    if success := metrics["backdoor_success"]:
        found.append(f"The backdoor gets {percent(success, 1)} of its flows past the model.")
    return found
