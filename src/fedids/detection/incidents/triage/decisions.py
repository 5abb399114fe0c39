"""What people do with incidents: verdicts, assignments, comments and suppressions, each with its history."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.core.times import in_words, utc
from fedids.detection.incidents.families import Technique
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.store.database import Store

Verdict = Literal["true", "false"] | None

# The same words from the same person within this time were sent twice.
_REPEAT = timedelta(minutes=1)
_VERDICT_EVENTS = ("true", "false", "open", "inherited", "disinherited", "reopened")
_WORDS = {
    "true": "marked it a true attack",
    "false": "marked it a false alarm",
    "open": "took the verdict back",
    "inherited": "carried over an earlier incident's false verdict, for the traffic that is the same",
    "disinherited": "reopened it, since the verdict that it had inherited was taken back",
    "reopened": "reopened it, since its traffic had changed",
    "assigned": "assigned it to",
    "unassigned": "left it to nobody",
    "commented": "commented",
    "suppressed": "suppressed",
    "unsuppressed": "stopped suppressing",
    "allowed": "allowed",
    "disallowed": "took off the allowlist",
    "published": "published to the other sites",
    "withdrawn": "withdrew",
}


@dataclass(frozen=True)
class Change:
    """A line of the history. `subject` is an incident's id, "suppression N", "allowlist" or "indicators"."""

    time: datetime
    author: str
    event: str
    subject: str
    text: str

    @property
    def words(self) -> str:
        return _WORDS[self.event]

    def __str__(self) -> str:
        label = (
            {"true": f" ({self.text})", "assigned": f" {self.text}"}.get(self.event, "") if self.text else ""
        )
        return f"{self.author} {self.words}{label} on {self.time:%Y-%m-%d at %H:%M:%S} UTC"


@dataclass(frozen=True)
class Review:
    """An incident with what people have added. `label` is its family, where an analyst has corrected it."""

    incident: Incident
    label: str | None = None
    assignee: str | None = None

    @property
    def family(self) -> str:
        return self.label or self.incident.family

    @property
    def title(self) -> str:
        return self._corrected.title

    @property
    def technique(self) -> Technique | None:
        return self._corrected.technique

    @property
    def mark(self) -> str:
        """The verdict and the label as one word, which shows whether either has changed."""
        return self.label or self.incident.verdict or "open"

    def to_dict(self) -> dict[str, object]:
        return {"title": self.title, **vars(self.incident), "label": self.label, "assignee": self.assignee}

    @property
    def _corrected(self) -> Incident:
        return replace(self.incident, family=self.label, evidence=()) if self.label else self.incident


class AlreadyJudged(FedidsError):
    """Someone else has changed the incident since the author looked at it."""


class Triage:
    """One person's work on a store. Make each change inside `store.transaction()`."""

    def __init__(self, store: Store, author: str | None = None) -> None:
        self._store, self._author = store, author or local_user()

    def review(self, id: str) -> Review:
        if incident := self._store.incident(id):
            return self.reviews([incident])[0]
        raise FedidsError(f"{self._store.folder} has no incident {id}")

    def reviews(self, incidents: Sequence[Incident]) -> list[Review]:
        query = "SELECT id, label, assignee FROM incidents WHERE id IN (SELECT value FROM json_each(?))"
        added = {id: rest for id, *rest in self._store.run(query, json.dumps([one.id for one in incidents]))}
        return [Review(one, *added.get(one.id, ())) for one in incidents]

    def judge(self, id: str, verdict: Verdict, family: str | None = None, seen: str | None = None) -> Review:
        """Give an incident a verdict, and optionally another family.

        `seen` is the `Review.mark` that the author saw. If that has changed since, nothing is overwritten.
        """
        review = self.review(id)
        label = None if family == review.incident.family else family
        judged = replace(review, incident=replace(review.incident, verdict=verdict), label=label)
        if seen not in (None, review.mark):
            last = self.last_verdict(id)
            if judged.mark == review.mark and last and last.author == self._author:
                return review
            raise AlreadyJudged(f"your verdict was not stored, because {last or 'it had changed'}")
        self._store.set_verdict(id, verdict, label)
        if judged.mark != review.mark:
            self._store.record(self._author, verdict or "open", id, label or "")
        return judged

    def last_verdict(self, id: str) -> Change | None:
        return next((change for change in self.history(id) if change.event in _VERDICT_EVENTS), None)

    def assign(self, id: str, assignee: str | None, seen: str | None = None) -> None:
        """Assign an incident to somebody, or to nobody.

        `seen` is the assignee that the author saw, or "" for none. If that has changed since, nothing is
        overwritten.
        """
        now = self.review(id).assignee
        if now != assignee and seen not in (None, now or ""):
            last = next(one for one in self.history(id) if one.event in ("assigned", "unassigned"))
            raise AlreadyJudged(f"your choice was not stored, because {last}")
        if now != assignee:
            self._store.run("UPDATE incidents SET assignee = ? WHERE id = ?", assignee, id)
            self._store.record(self._author, "assigned" if assignee else "unassigned", id, assignee or "")

    def comment(self, id: str, text: str) -> None:
        self.review(id)
        if not (text := text.strip()):
            raise FedidsError("a comment needs some words")
        for last in self.history(id, limit=1):
            if (last.author, last.text) == (self._author, text) and datetime.now(UTC) - last.time < _REPEAT:
                return
        self._store.record(self._author, "commented", id, text)

    def rules_for(self, incident: Incident, reason: str, expires: datetime) -> list[Suppression]:
        """Make the suppressions that cover an incident's findings, and nothing else."""
        keys = self._store.run("SELECT json_extract(span, '$.key') FROM incidents WHERE id = ?", incident.id)
        return Suppression.of(incident, reason, expires, keys[0][0] if keys else None)

    def covering(self, incident: Incident, rules: Sequence[Suppression]) -> list[Suppression]:
        """List those of the rules that are live, and cover a finding of the incident."""
        live = [rule for rule in rules if not rule.expired]
        own = self.rules_for(incident, "none", incident.last) if live else []
        return [
            rule for rule in live if any(rule.covers(replace(one, family=incident.family)) for one in own)
        ]

    def suppress(self, rule: Suppression, confirmed: bool = False) -> int:
        """Store a rule, and return its number. The same rule sent twice is stored once."""
        rule.check_width(confirmed)
        for old in self._store.suppressions():
            same = (old.scope, old.finding, old.reason) == (rule.scope, rule.finding, rule.reason)
            if same and abs(old.expires - rule.expires) < _REPEAT:
                return old.id
        number = self._store.suppress(replace(rule, author=self._author))
        text = f"{rule.scope} until {in_words(rule.expires)}: {rule.reason}"
        self._store.record(self._author, "suppressed", f"suppression {number}", text)
        return number

    def unsuppress(self, number: int) -> None:
        """Remove a rule. Removing one that is removed already changes nothing."""
        subject = f"suppression {number}"
        if rule := next((rule for rule in self._store.suppressions() if rule.id == number), None):
            self._store.run("DELETE FROM suppressions WHERE id = ?", number)
            self._store.record(self._author, "unsuppressed", subject, f"{rule.scope}: {rule.reason}")
        elif not self.history(subject):
            raise FedidsError(f"{self._store.folder} has no suppression {number}")

    def history(self, subject: str | None = None, limit: int = -1, offset: int = 0) -> list[Change]:
        """List the changes to one subject, or to all, the latest first."""
        where, values = ("subject = ?", [subject]) if subject else ("1", [])
        query = f"SELECT time, author, event, subject, text FROM history WHERE {where} ORDER BY id DESC"
        rows = self._store.run(f"{query} LIMIT ? OFFSET ?", *values, limit, offset)
        return [Change(utc(time), *rest) for time, *rest in rows]

    def history_length(self) -> int:
        return int(self._store.run("SELECT count(*) FROM history")[0][0])
