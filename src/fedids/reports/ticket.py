"""Exporting an incident or a case as a ticket, with its evidence, its decisions and filters for its flows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from fedids.core.release import VERSION
from fedids.core.text import counted
from fedids.core.times import TO_THE_MINUTE
from fedids.deployment.response import open_responder
from fedids.detection.incidents.cases import Case, Member, Stage
from fedids.detection.incidents.descriptions import described, details_of, facts_of
from fedids.detection.incidents.incident import Incident, plain
from fedids.detection.incidents.triage.decisions import Change, Review, Triage
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.store.database import Store
from fedids.outputs.response.actions import Action
from fedids.reports.log_filters import log_filters

FORMAT_VERSION = 1
_VERDICTS = {"true": "true attack", "false": "false alarm", None: "open"}


@dataclass(frozen=True)
class Ticket:
    """An incident or a case. `reviews` has every incident, and only a case has `hosts` and `stages`."""

    id: str
    kind: str
    title: str
    severity: str
    verdict: str | None
    first: datetime
    last: datetime
    reviews: list[Review]
    hosts: list[Member]
    stages: list[Stage]
    history: list[Change]
    actions: list[Action]
    suppressions: list[Suppression]
    filters: dict[str, str]
    exported: datetime

    def to_json(self) -> str:
        stages = [
            {
                **{name: getattr(one, name) for name in ("title", "first", "last", "hosts", "peers")},
                "incident": one.incident.id,
            }
            for one in self.stages
        ]
        content = {
            "format_version": FORMAT_VERSION,
            "fedids": VERSION,
            **{name: value for name, value in vars(self).items() if name != "reviews"},
            "stages": stages,
            "incidents": [review.to_dict() for review in self.reviews],
            "actions": [action.to_dict() for action in self.actions],
            "suppressions": [{"scope": rule.scope, **vars(rule)} for rule in self.suppressions],
        }
        # A ticket system may paste this into a page.
        return json.dumps(content, indent=2, default=plain).replace("<", "\\u003c") + "\n"

    def to_html(self) -> str:
        from fedids.reports.incident_pages import incident_environment  # a sensor has no templates

        return incident_environment().get_template("ticket.html").render(ticket=self, verdicts=_VERDICTS)

    def lines(self) -> Iterator[str]:
        """Put the ticket into lines for a terminal."""
        yield f"{self.title}  {self.severity}, {_VERDICTS[self.verdict]}"
        yield f"{self.kind} {self.id}, from {_minute(self.first)} to {_minute(self.last)} UTC"
        sections = {
            "Hosts, the first infected first": [
                f"{_minute(one.first)}  {', '.join([one.address, *facts_of(one.asset)])}  {one.severity}"
                for one in self.hosts
            ],
            "Stages": [
                f"{_minute(one.first)} to {_minute(one.last)}  {one.title}: {one.strongest.text}"
                for one in self.stages
            ],
            "Incidents" if self.stages else "Evidence": [
                line for one in self.reviews for line in self._lines_of(one)
            ],
            "Decisions": self.decisions,
            "To find the flows in your own logs": [f"{tool}: {text}" for tool, text in self.filters.items()],
        }
        for heading, lines in sections.items():
            if lines:
                yield from ("", heading, *(f"  {line}" for line in lines))

    @property
    def decisions(self) -> list[str]:
        """List in sentences what people and the policy have done, in order of time."""
        changes = [
            (one.time, f"Incident {one.subject[:8]}: {one.author} {one.words} {one.text}".strip())
            for one in self.history
        ]
        for action in self.actions:
            for step in action.history:
                why = f": {step.reason}" if step.reason and step.event != "proposed" else ""
                changes.append((step.time, f"{action.title} was {step.event} by {step.author}{why}"))
        rules = (
            f"Suppressed until {_minute(one.expires)}: {one.scope}: {one.reason}" for one in self.suppressions
        )
        return [*(f"{_minute(time)}  {text}" for time, text in sorted(changes)), *rules]

    def _lines_of(self, review: Review) -> Iterator[str]:
        one = review.incident
        if self.stages:
            yield f"{one.id}  {_minute(one.first)}  {one.severity}, {_VERDICTS[one.verdict]}  {review.title}"
            return
        yield f"{described(one.host or 'many hosts', one)}, {counted(one.count, 'flow')}, in case {one.case}"
        yield from filter(None, [one.reopened, *one.notes])
        for item in one.evidence:
            excuse = ["marked false before"] if item.excused is not None else []
            yield "; ".join([f"{item.title}: {item.text}", *details_of(item), *excuse])
        yield from map(str, one.drivers)


def _minute(time: datetime) -> str:
    return time.strftime(TO_THE_MINUTE)


def ticket_for(subject: Incident | Case, store: Store) -> Ticket:
    triage, rules = Triage(store), store.suppressions()
    if isinstance(subject, Case):
        ids = [*subject.ids(judged=False), *subject.ids(judged=True)]
        incidents = sorted(filter(None, map(store.incident, ids)), key=lambda one: (one.first, one.id))
        kind, title, hosts, stages = "case", subject.title, subject.members(), subject.stages
    else:
        incidents, kind, title, hosts, stages = [subject], "incident", triage.review(subject.id).title, [], []
    with open_responder(store.folder) as responder:
        actions = {action.id: action for one in incidents for action in responder.actions(incident=one.id)}
    # A host's low findings are mostly its ordinary software, which would bury the flows that matter.
    reported = [one for one in incidents if one.severity != "low" and one.verdict != "false"]
    return Ticket(
        *(subject.id, kind, title, subject.severity, subject.verdict, subject.first, subject.last),
        triage.reviews(incidents),
        hosts,
        stages,
        history=sorted(
            (change for one in incidents for change in triage.history(one.id)), key=lambda one: one.time
        ),
        actions=list(actions.values()),
        suppressions=list(dict.fromkeys(rule for one in incidents for rule in triage.covering(one, rules))),
        filters=log_filters(reported or incidents),
        exported=datetime.now(UTC),
    )
