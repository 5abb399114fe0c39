"""What the report and the console open with: whether a training worked, and what needs attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fedids.core.text import counted
from fedids.detection.wording import listed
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

# Guessing flags attacks and harmless flows equally often. A model this close to that has learned nothing.
_LEAST_SKILL = 0.25
_FEW_CAUGHT, _MANY_FALSE_ALARMS, _FAMILY_MISSED = 0.8, 0.02, 0.5
# Accuracy differs by about this much between seeds.
_CLEARLY_WORSE = 0.01
# A loss of half as much again as its lowest, and by a margin, is no noise.
_LOSS_FACTOR, _LOSS_MARGIN = 1.5, 0.1
_MOST_SITES = 12

_FAILURES = {
    "diverged": "The training diverged",
    "void": "The training was stopped by void rounds",
    "worse": "The training ended with objections from its sites",
    "unjudged": "The training ended with too few of its sites' judgements",
}


@dataclass(frozen=True)
class Conclusion:
    """`sites` are tested with the `kind` of model that they end with."""

    tone: Literal["good", "warn", "bad", ""]
    headline: str
    facts: Sequence[str] = ()
    attention: Sequence[str] = ()
    sites: Sequence[SiteResult] = ()
    more_sites: int = 0
    kind: str = "federated"
    added: Mapping[str, str] = field(default_factory=dict)


def conclusion_of(metrics: Metrics) -> Conclusion:
    """Of a finished run."""
    found = replace(_of_figures(metrics), added=added_at(metrics, _MOST_SITES))
    if not metrics.get("usable", True):
        headline = "It did not work: the sites were given no model."
        found = replace(
            found, tone="bad", headline=headline, facts=[sentence(metrics["stopped"]), *found.facts]
        )
    if found.tone == "bad" and metrics["setup"]["defence"] == "none":
        undefended = "The defence was off, so a single site could ruin the model."
        found = replace(found, attention=[*found.attention, undefended])
    return found


def _of_figures(metrics: Metrics) -> Conclusion:
    overall = {kind: metrics["models"][kind]["all"] for kind in kinds_in(metrics)}
    history, kind = metrics["rounds"], joined_kind(overall)
    attention = [*judgements.sentences(metrics), *_about_rounds(history), *_about_attack(metrics)]
    if metrics.get("model_labelled"):
        about = "The sites' rows are model-labelled, by the behaviour detectors, and give no accuracy."
    else:
        about = "No test flows had labels, so what the model catches is not known."
    if kind not in overall:
        return _untested(history, [about], attention)
    shared, kept = overall.get("federated", overall[kind]), overall[kind]
    sites = [site for site in site_results(metrics) if site.models]
    shown = worst_off(sites, _MOST_SITES)
    facts = [f"On flows kept out of training, {_quality(kept, 'the model that a site ends with')}."]
    if metrics.get("model_labelled"):
        facts.append("That is at the sites with labels of their own. The others' rows are model-labelled.")
    if alone := overall.get("local"):
        facts.append(sentence(_quality(alone, "a site's model trained alone")))
    attention = [*_about_quality(kept, metrics["confusion"].get(kind, {}), sites), *attention]
    tone: Literal["good", "warn", "bad"] = "warn" if attention else "good"
    headline = f"It worked{', with points that need attention' if attention else ''}."
    if _is_guessing(shared):
        tone, headline = "bad", "It did not work: the shared model is little better than guessing."
        facts.insert(0, sentence(_quality(shared, "the shared model")))
    elif alone and kept["accuracy"] < alone["accuracy"] - _CLEARLY_WORSE:
        tone, headline = "bad", "Joining did not pay: the sites did better alone."
    elif _weaknesses(kept):
        headline = "The training finished, but its model is weak."
    return Conclusion(tone, headline, facts, attention, shown, len(sites) - len(shown), kind)


def conclusion_of_training(overview: Overview) -> Conclusion:
    """Of the latest training on a ledger, which knows no test figures."""
    history, head = overview.history, overview.head
    attention, facts = _about_rounds(history), []
    if last := next((entry for entry in reversed(history) if entry["accuracy"] is not None), None):
        facts.append(
            f"After round {last['round']}, the last measured, the model agreed with the sites' own labels on "
            f"{percent(last['accuracy'], 1)} of held-out flows, harmless ones included."
        )
    if head and head.stop in _FAILURES:
        return Conclusion("bad", f"{_FAILURES[head.stop]}, and gave the sites no model.", facts, attention)
    if not (head and head.stop):
        return Conclusion("warn" if attention else "", "The training is under way.", facts, attention)
    facts.append(
        "What it catches, and its false alarms, are measured at each site, on the Models page there."
    )
    return _untested(history, facts, attention)


def _untested(history: Sequence[Metrics], facts: Sequence[str], attention: Sequence[str]) -> Conclusion:
    if _loss_rose(history):
        return Conclusion("bad", "The training finished, but its model got worse.", facts, attention)
    headline = f"The training finished{', with points that need attention' if attention else ''}."
    return Conclusion("warn" if attention else "good", headline, facts, attention)


def _quality(model: Metrics, subject: str) -> str:
    caught, false_alarms = caught_by(model), false_alarms_of(model)
    parts = [
        "met no attack" if caught is None else f"catches {percent(caught, 1)} of attack flows",
        "met no harmless flow"
        if false_alarms is None
        else f"wrongly flags {per_10_000(false_alarms)} in 10,000 harmless ones",
    ]
    return f"{subject} {', and '.join(parts)}"


def _is_guessing(model: Metrics) -> bool:
    caught = caught_by(model)
    return (1 if caught is None else caught) - (false_alarms_of(model) or 0) < _LEAST_SKILL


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


def _about_rounds(history: Sequence[Metrics]) -> list[str]:
    found, of_all = list(filter(None, [_loss_rose(history)])), f"of {counted(len(history), 'round')}"
    excluded = rounds.exclusions(history)
    for one in excluded[:3]:
        found.append(
            f"The update of {one.site} was left out of {len(one.rounds)} {of_all}: {one.last_reason}."
        )
    if more := [one.site for one in excluded[3:]]:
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
