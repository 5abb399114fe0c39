"""The federation at a glance: how the latest training went, each site's standing, and new campaigns."""

import shlex
from dataclasses import replace

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from fedids.console.checked_ledger import CheckedLedger, checked_ledger
from fedids.console.pages.campaigns import shown_campaign
from fedids.console.paging import Paging
from fedids.console.party import Party, SiteFolder
from fedids.console.view import Viewing
from fedids.core.errors import FedidsError
from fedids.deployment.running.status import PartyStatus, read_status
from fedids.detection.incidents.search import Filter
from fedids.detection.store.database import Store
from fedids.federation.restored.mark import read_mark
from fedids.intelligence.exchange.campaigns import read_campaigns
from fedids.reports import rounds
from fedids.reports.conclusion import Conclusion, conclusion_of, conclusion_of_training, doubt_of
from fedids.reports.wording import Metrics

_CAMPAIGNS = 2
_STOPPED = {
    "run": ("The run was interrupted.", "Nothing is lost. Go on with: fedids simulate --out {} --resume"),
    "coordinator": ("The training was interrupted.", "It goes on when the coordinator is started again."),
    "keeper": ("The training had not ended.", "This keeper is not running, so its ledger may be behind."),
}

router = APIRouter()


@router.get("/federation")
def federation(view: Viewing, page: int = 1) -> Response:
    # The order matters: a run that ends meanwhile writes its ledger, then its figures, and then stops.
    party = view.party
    running, metrics, ledger = party.is_running, party.metrics, checked_ledger(party)
    overview, status = ledger.overview, None if party.role == "run" else read_status(party.folder)
    closed = bool(overview.head and overview.head.kind == "Closing")
    history = metrics["rounds"] if metrics and closed else overview.history
    campaigns = read_campaigns(party.folder) if party.sees_campaigns else []
    return view.page(
        "federation.html",
        overview=overview,
        ledger=ledger,
        conclusion=_conclusion(party, ledger, metrics, running, status),
        running=running,
        done=len(rounds.since_restart(overview.history)),
        measured=next((entry for entry in reversed(history) if entry["accuracy"] is not None), None),
        status=status,
        paging=Paging(len(overview.sites), page),
        campaigns=[shown_campaign(one, party) for one in campaigns[:_CAMPAIGNS]],
        more_campaigns=len(campaigns[_CAMPAIGNS:]),
        waiting={name: _open_incidents(site) for name, site in party.sites.items() if site.has_detected},
        charts=[*rounds.convergence(history), *rounds.safety(history)],
    )


@router.get("/report")
def report(view: Viewing) -> Response:
    """Show the stored report, but only while the ledger is still sound, since the report cannot know that."""
    party = view.party
    if not party.report:
        raise HTTPException(404, "There is no report here. `fedids simulate` writes one when its run ends")
    ledger = checked_ledger(party)
    if not ledger.is_current:
        return view.page("checking.html")
    if doubt := doubt_of(ledger.overview, finished=party.metrics is not None):
        raise FedidsError(" ".join(["The report is not shown.", doubt.headline, *doubt.facts]))
    return FileResponse(party.report, media_type="text/html")


def _conclusion(
    party: Party, ledger: CheckedLedger, metrics: Metrics | None, running: bool, status: PartyStatus | None
) -> Conclusion | None:
    """Return the conclusion that the page opens with, or None before the first training."""
    overview, head = ledger.overview, ledger.overview.head
    closed = bool(head and head.kind == "Closing")
    if doubt := doubt_of(overview, finished=bool(metrics) and ledger.is_current):
        return doubt
    if not (ledger.is_current or (running and head and not closed)):
        return Conclusion("", "The ledger is being checked.", ["The answer follows when that is done."])
    if metrics:
        return conclusion_of(metrics, overview)
    if status and status.round and not overview.integrity.size and not read_mark(party.folder):
        advice = f"This {party.role} has trained, yet {party.ledger} has no block. Restore a backup."
        return Conclusion("bad", "The ledger is missing.", [advice])
    so_far = conclusion_of_training(overview)
    # A run goes on after a good training, to test its models.
    if closed and not (head and head.usable and party.role == "run"):
        return so_far
    if not overview.opening and (running or party.role != "run"):
        return None
    if running:
        return replace(so_far, tone="", headline="The training is under way.")
    headline, advice = _STOPPED[party.role]
    return Conclusion("warn", headline, [advice.format(shlex.quote(str(party.folder)))], so_far.attention)


def _open_incidents(site: SiteFolder) -> dict[str, int]:
    """Count the site's open incidents by severity."""
    with Store(site.state) as store:
        return store.counts("severity", Filter(verdict="open"))
