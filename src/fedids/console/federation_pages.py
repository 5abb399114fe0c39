"""The federation at a glance: how the latest training went, each site's standing, and new campaigns."""

import shlex
from dataclasses import replace

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from fedids.console.campaign_pages import name_of
from fedids.console.paging import Paging
from fedids.console.party import Party, SiteFolder
from fedids.console.view import Viewing
from fedids.deployment.status import read_status
from fedids.detection.store import Filter, Store
from fedids.intelligence.campaigns import read_campaigns
from fedids.reports import rounds
from fedids.reports.conclusion import Conclusion, conclusion_of, conclusion_of_training
from fedids.reports.overview import Overview, read_overview
from fedids.reports.wording import Metrics

_STOPPED = {
    "run": ("The run was interrupted.", "Nothing is lost. Go on with: fedids simulate --out {} --resume"),
    "coordinator": ("The training was interrupted.", "It goes on when the coordinator is started again."),
    "keeper": ("The training had not ended.", "This keeper is not running, so its ledger may be behind."),
}

router = APIRouter()


@router.get("/federation")
def federation(view: Viewing, page: int = 1) -> Response:
    # In this order, since a run that ends meanwhile writes its ledger, then its figures, and then stops.
    party = view.party
    running, metrics, overview = party.is_running, party.metrics, read_overview(party.ledger)
    closed = bool(overview.head and overview.head.kind == "Closing")
    history = metrics["rounds"] if metrics and closed else overview.history
    campaigns = read_campaigns(party.folder)[:2] if party.sees_campaigns else []
    return view.page(
        "federation.html",
        overview=overview,
        conclusion=_conclusion(party, overview, metrics, running),
        running=running,
        done=len(rounds.since_restart(overview.history)),
        measured=next((entry for entry in reversed(history) if entry["accuracy"] is not None), None),
        status=None if party.role == "run" else read_status(party.folder),
        paging=Paging(len(overview.sites), page),
        campaigns={name_of(campaign): campaign for campaign in campaigns},
        waiting={name: _open_incidents(site) for name, site in party.sites.items()},
        charts=[*rounds.convergence(history), *rounds.safety(history)],
    )


@router.get("/report")
def report(view: Viewing) -> Response:
    if path := view.party.report:
        return FileResponse(path, media_type="text/html")
    raise HTTPException(404, "There is no report here. `fedids simulate` writes one when its run ends")


def _conclusion(
    party: Party, overview: Overview, metrics: Metrics | None, running: bool
) -> Conclusion | None:
    """None before the first training."""
    head, size = overview.head, overview.integrity.size
    closed = bool(head and head.kind == "Closing")
    if overview.integrity.damage:
        return Conclusion("bad", "The ledger is damaged, so how the training went cannot be told from it.")
    if metrics and not closed:
        facts = [
            f"The run finished, yet its ledger ends before block {size}, with the training still open.",
            "Put a copy that passes the audit in its place.",
        ]
        return Conclusion("bad", "The ledger has been cut short.", facts)
    if metrics:
        return conclusion_of(metrics)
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
    """By severity."""
    if not site.has_detected:
        return {}
    with Store(site.state) as store:
        return store.counts("severity", Filter(verdict="open"))
