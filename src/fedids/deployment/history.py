"""A site's whole history: triage, the decisions on actions, and the promotions of models."""

from dataclasses import dataclass
from pathlib import Path

from fedids.deployment.response import open_responder
from fedids.detection.incidents.triage.decisions import Change, Triage
from fedids.outputs.response.actions import Action, ActionEvent

_WORDS = {
    "approved": "approved",
    "changed": "changed the length of",
    "declined": "declined",
    "undone": "undid",
    "expired": "let the time run out on",
    "withdrawn": "withdrew",
    "promoted": "promoted",
    "rolled back": "rolled back to",
}


@dataclass(frozen=True)
class Decision(Change):
    """A decision on an action or a model. Its `subject` is "action ID" or "model N"."""

    @property
    def words(self) -> str:
        return _WORDS[self.event]


def site_history(state: Path, site: Path | None, limit: int) -> tuple[list[Change], int]:
    """Return the latest changes, the latest first, and the number of all.

    `site` is the folder of the models.
    """
    with open_responder(state) as responder:
        triage, (decided, total) = Triage(responder.incidents), responder.decisions(limit)
        promotions = _promotions(site) if site else []
        changes = [*(_of_action(*one) for one in decided), *triage.history(limit=limit), *promotions]
        total += triage.history_length() + len(promotions)
    return sorted(changes, key=lambda change: change.time, reverse=True)[:limit], total


def _of_action(action: Action, event: ActionEvent) -> Decision:
    what = f"the {'isolation' if action.kind == 'isolate' else 'block'} of {action.address}"
    text = f"{what}: {event.reason}" if event.reason else what
    return Decision(event.time, event.author, event.event, f"action {action.id}", text)


def _promotions(site: Path) -> list[Decision]:
    # A sensor that is in no federation never loads this.
    from fedids.deployment.models.store import ModelStore

    found = []
    for one in reversed(ModelStore(site).history()):
        event, model = "rolled back" if one.rollback else "promoted", f"model {one.number}"
        found.append(Decision(one.time, one.author, event, model, model))
    return found
