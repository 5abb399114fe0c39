"""Works out what a policy would have done about past incidents. Nothing is stored or enforced."""

from contextlib import closing
from dataclasses import dataclass, replace

from fedids.detection.incidents.incident import Incident
from fedids.detection.store.database import Store
from fedids.outputs.response import decisions, usage
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.policy import ResponsePolicy
from fedids.outputs.response.proposals import proposals_of
from fedids.outputs.response.store import ActionStore


@dataclass(frozen=True)
class RuleMatch:
    """A rule that matched an incident. The address would have been blocked, unless there is an `obstacle`."""

    address: str
    incident: Incident
    obstacle: str | None

    def to_dict(self) -> dict[str, object]:
        incident = self.incident
        about = {"time": incident.last.isoformat(), "incident": incident.id, "verdict": incident.verdict}
        return {"address": self.address, "blocked": not self.obstacle, "obstacle": self.obstacle, **about}


def replay(policy: ResponsePolicy, incidents: Store, site: SiteAddresses) -> list[RuleMatch]:
    """Put each stored incident to the policy, as if at the time of its last flow."""
    site = replace(site, tenant=policy.tenant)
    past = sorted(incidents.incidents(limit=-1), key=lambda incident: (incident.last, incident.id))
    steps = [(incident, list(proposals_of(incident, site))) for incident in past]
    addresses = {one.address for _, proposals in steps for one in proposals if one.kind == "block"}
    matches = []
    with closing(ActionStore(None)) as store:
        usage.note(store, usage.Usage(incidents).of(addresses))
        for incident, proposals in steps:
            decisions.expire(store, incident.last)
            usage.note_popular(store, incident, site)
            for proposal in proposals:
                was_active = store.actions("active", proposal.address)
                obstacle = decisions.consider(store, proposal, site, policy, incident.last)
                if obstacle or (store.actions("active", proposal.address) and not was_active):
                    matches.append(RuleMatch(proposal.address, incident, obstacle))
    return matches
