"""Who is in the federation: founding it, and amending it with the keepers' approval.

These run beside a live coordinator. They only read its ledger, and leave each approved change in its folder.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, require
from fedids.core.settings import first_difference, read_settings
from fedids.deployment.folders import federation_settings, require_role, settings_file, welcome_path
from fedids.deployment.joining import certificates
from fedids.deployment.joining.enrolment import (
    GENESIS_FILE,
    Genesis,
    PendingAmendment,
    Request,
    SettingsProposal,
    SignedApproval,
    Welcome,
    genesis_of,
    has_joined,
    read_file,
)
from fedids.deployment.running.uplink import parent_charter
from fedids.deployment.settings import FederationSettings, check_name
from fedids.ledger import entries
from fedids.ledger.chain import Chain, Members
from fedids.ledger.charter import VERSION, Charter, Terms, digest_of
from fedids.ledger.contracts import dispatch
from fedids.ledger.entries import (
    Amendment,
    Approvable,
    Approval,
    Handover,
    Head,
    Membership,
    Proposal,
    Upgrade,
)
from fedids.ledger.store import LEDGER_FILE, open_to_read
from fedids.secagg.identity import Identity, PublicKeys
from fedids.secagg.signed import Signed

PROPOSAL_FILE = "settings.proposal"

Kind = TypeVar("Kind", bound=Approvable)


@dataclass(frozen=True)
class MemberList:
    """The members, once the changes that still wait for the ledger are applied too."""

    chain: Chain
    revoked: frozenset[str] = frozenset()

    def after(self, change: Membership | Handover) -> "MemberList":
        if isinstance(change, Handover):
            chain, _ = dispatch.hand_over(self.chain, change, b"")
            return MemberList(chain, self.revoked | (self.names - MemberList(chain).names))
        chain, _ = dispatch.change_members(self.chain, change, b"")
        return MemberList(
            chain, self.revoked | {change.party.name} if change.action == "revoke" else self.revoked
        )

    @property
    def names(self) -> frozenset[str]:
        return frozenset({*self.chain.charter.keepers_by_name, *self.chain.members.sites})

    def __contains__(self, party: PublicKeys) -> bool:
        return party in self.chain.charter.keepers or party == self.chain.members.sites.get(party.name)

    def holds(self, change: Membership | Handover) -> bool:
        """Tell whether this change has been applied already."""
        if isinstance(change, Handover):
            return change.previous != digest_of(self.chain.charter.keepers)
        gone = change.party.name in self.revoked
        return gone or (change.action == "enrol" and change.party.name in self.chain.members.sites)


def pending_changes(folder: Path) -> list[Path]:
    return sorted((folder / "changes").glob("*.json"))


def members_of(folder: Path) -> MemberList:
    genesis = genesis_of(folder)
    members = MemberList(
        Chain(genesis.charter, members=Members({party.name: party for party in genesis.founders}))
    )
    waiting: list[entries.Entry] = []
    for path in pending_changes(folder):
        try:
            waiting.append(read_file(path, PendingAmendment).entry)
        except FileNotFoundError:
            continue  # the coordinator has just put it on the ledger, which is read next
    for change in (*_recorded(folder), *waiting):
        if isinstance(change, Membership | Handover) and not members.holds(change):
            members = members.after(change)
    return members


def enrol(
    folder: Path, requests: Sequence[Path], approvals: Sequence[Path] = (), replacing: str | None = None
) -> list[Path]:
    """Answer requests with welcomes. The first call founds the federation; a member's request renews it."""
    require_role(folder, "coordinator")
    asking = [_read_request(folder, path) for path in requests]
    if not has_joined(folder):
        found(folder, asking)
    if not any(request.role == "keeper" for request in asking):
        _refuse_replacing(asking[0], replacing)
    welcomes = admit(folder, asking, read_approvals(approvals), replacing)
    return [one.write(welcome_path(folder, r.party.name)) for r, one in zip(asking, welcomes, strict=True)]


def admit(
    folder: Path, requests: Sequence[Request], approvals: Sequence[Signed] = (), replacing: str | None = None
) -> tuple[Welcome, ...]:
    """Return a welcome for each checked request. Only parties that are not members yet need approvals."""
    members = members_of(folder)
    changes = [with_approvals(change, approvals) for change in _admissions(members, requests, replacing)]
    for change in changes:
        members = members.after(change)
    issued = [certificates.issue(folder, r.party.name, r.certificate_request.encode()) for r in requests]
    for change in changes:
        _submit(folder, change)
    genesis, handovers = genesis_of(folder), tuple(handover for _, handover in members.chain.handovers)
    return tuple(Welcome(genesis=genesis, certificate=pem.decode(), handovers=handovers) for pem in issued)


def admissions(
    folder: Path, requests: Sequence[Request], replacing: str | None
) -> list[Membership | Handover]:
    """Return the changes that the keepers must approve before these requests are answered."""
    return _admissions(members_of(folder), requests, replacing)


def _admissions(
    members: MemberList, requests: Sequence[Request], replacing: str | None
) -> list[Membership | Handover]:
    changes: list[Membership | Handover] = []
    for request in (request for request in requests if request.party not in members):
        name = request.party.name
        require(
            name not in members.revoked,
            f"{name} was revoked, and its certificate has that name. Join under a new one.",
        )
        require(
            name not in members.names, f"{name} is a member already, with other keys. Choose another name."
        )
        changes.append(_admission(members.chain.charter, request, replacing))
    return changes


def revoke(folder: Path, name: str, approvals: Sequence[Path]) -> Chain:
    """Remove a site or a keeper, and return the chain with the members that are left."""
    require_role(folder, "coordinator")
    members = members_of(folder)
    change = with_approvals(_revocation(members.chain, name)[1], read_approvals(approvals))
    left = members.after(change).chain
    _submit(folder, change)
    return left


def revoked_by(folder: Path, approvals: Sequence[Path]) -> str:
    """Return the name of the site or keeper whose removal these files approve."""
    require_role(folder, "coordinator")
    members, given = members_of(folder), {signed.read(Approval) for signed in read_approvals(approvals)}
    names = []
    for name in sorted(members.names):
        with suppress(Refused):  # none of three keepers can be removed
            if _revocation(members.chain, name)[1].approval in given:
                names.append(name)
    if len(names) != 1:
        raise FedidsError(
            f"these approve the removal of {' and '.join(names) or 'no present member'}. Name the files "
            "that `fedids federation approve DIR --revoke NAME` wrote for one site or keeper."
        )
    return names[0]


def _revocation(chain: Chain, name: str) -> tuple[PublicKeys, Membership | Handover]:
    if keeper := chain.charter.keepers_by_name.get(name):
        return keeper, Handover.without(chain.charter, name)
    site = chain.members.keys_of(name)
    return site, Membership(action="revoke", party=site)


def upgrade(folder: Path, approvals: Sequence[Path]) -> Upgrade:
    """Submit the upgrade that the keepers approved. Their approvals say whether the defence is kept."""
    require_role(folder, "coordinator")
    given = read_approvals(approvals)
    choices = [with_approvals(_upgrade_for(folder, keep), given) for keep in (False, True)]
    change = max(choices, key=lambda choice: len({approval.sender for approval in choice.approvals}))
    try:
        dispatch.upgrade(chain_of(folder), change, b"")
    except Refused as error:
        if len(change.approvals) < max(len(given), 1) and all(choice.approvals for choice in choices):
            raise Refused(f"{error}. The keepers must agree on whether to give --keep-defence.") from None
        raise
    _submit(folder, change)
    return change


def check_rules(folder: Path, settings: FederationSettings) -> None:
    """Refuse settings whose rules or seed differ from the charter's.

    They may name either the founding defence, or the one that an upgrade puts in its place.
    """
    charter = genesis_of(folder).charter
    allowed = [charter.rules, Upgrade.of(charter).rules] if charter.version < VERSION else [charter.rules]
    if all(first_difference(settings.rules, rules) for rules in allowed) or settings.seed != charter.seed:
        raise FedidsError(
            f"{folder / 'coordinator.toml'}: [rules] and seed were fixed at the founding. "
            "Restore them from charter.json, or found another federation."
        )


def propose_settings(folder: Path) -> Path:
    """Write the settings in coordinator.toml as a proposal, for the keepers' operators."""
    path = settings_file(folder, "coordinator")
    proposal = chain_of(folder).proposal(read_settings(path, FederationSettings).terms)
    if proposal is None:
        raise FedidsError(f"the settings in {path} are the pinned ones. Edit it first.")
    return SettingsProposal(proposal=proposal).write(folder / PROPOSAL_FILE)


def adopt_settings(folder: Path, approvals: Sequence[Path]) -> None:
    require_role(folder, "coordinator")
    proposal = with_approvals(
        read_file(folder / PROPOSAL_FILE, SettingsProposal).proposal, read_approvals(approvals)
    )
    entries.check_approvals(chain_of(folder).charter, proposal)
    SettingsProposal(proposal=proposal).write(folder / PROPOSAL_FILE)


def approvals_for(folder: Path, wanted: Proposal) -> tuple[Signed, ...]:
    path = folder / PROPOSAL_FILE
    held = read_file(path, SettingsProposal).proposal if path.exists() else wanted
    if held.approval != wanted.approval or not held.approvals:
        raise FedidsError(
            f"the keepers have not approved the settings in {folder / 'coordinator.toml'}. Restore the "
            f"earlier ones, or run: fedids federation propose {folder}"
        )
    return held.approvals


def approve_settings(folder: Path, path: Path) -> tuple[Terms, Path]:
    require_role(folder, "keeper")
    proposal = read_file(path, SettingsProposal).proposal
    proposal.terms.schedule.check(genesis_of(folder).charter.rules, proposal.terms.training)
    return proposal.terms, write_approval(folder, proposal, "settings")


def approve_enrolment(folder: Path, request: Path, replacing: str | None = None) -> tuple[Request, Path]:
    require_role(folder, "keeper")
    asking = _read_request(folder, request)
    if asking.role == "site":
        _refuse_replacing(asking, replacing)
    change = _admission(members_of(folder).chain.charter, asking, replacing)
    return asking, write_approval(folder, change, f"enrol-{asking.party.name}")


def _admission(charter: Charter, request: Request, replacing: str | None) -> Membership | Handover:
    if request.role == "keeper":
        return Handover.of(charter, request.party, replacing)
    return Membership(action="enrol", party=request.party)


def _refuse_replacing(site: Request, replacing: str | None) -> None:
    if replacing:
        raise FedidsError(f"{site.party.name} is a site, and --replace is for a keeper")


def approve_revocation(folder: Path, name: str) -> tuple[PublicKeys, Path]:
    require_role(folder, "keeper")
    party, change = _revocation(members_of(folder).chain, name)
    return party, write_approval(folder, change, f"revoke-{name}")


def approve_upgrade(folder: Path, keep_defence: bool = False) -> tuple[Upgrade, Path]:
    require_role(folder, "keeper")
    change = _upgrade_for(folder, keep_defence)
    return change, write_approval(folder, change, f"upgrade-{VERSION}")


def _upgrade_for(folder: Path, keep_defence: bool) -> Upgrade:
    charter = genesis_of(folder).charter
    if max([charter.version, *(u.version for u in _recorded(folder) if isinstance(u, Upgrade))]) >= VERSION:
        raise FedidsError(
            f"the federation of {folder} follows version {VERSION} already, and needs no upgrade"
        )
    return Upgrade.of(charter, keep_defence=keep_defence)


def write_approval(folder: Path, amendment: Approvable, name: str) -> Path:
    keeper = Identity.load(folder)
    approval = SignedApproval(approval=entries.approve(keeper, genesis_of(folder).charter, amendment))
    return approval.write(folder / f"{name}-by-{keeper.name}.approval")


def _read_request(folder: Path, path: Path) -> Request:
    request = read_file(path, Request)
    check_request(folder, request)
    return request


def check_request(folder: Path, request: Request) -> None:
    request.verify(certificates.credentials_of(folder).root.read_bytes())
    try:
        check_name(request.party.name)
    except ValueError as error:
        raise Refused(str(error)) from None
    certificates.requested_key(request.party.name, request.certificate_request.encode())


def found(folder: Path, requests: Sequence[Request]) -> None:
    settings = federation_settings(folder)
    parties = {(request.role, request.party.name): request.party for request in requests}
    named = [("keeper", name) for name in settings.keepers] + [("site", name) for name in settings.sites]
    missing = [key for key in named if key not in parties]
    strangers = [key for key in parties if key not in named]
    if missing or strangers or len(requests) != len(named):
        wrong = [f"{role} {name} is missing" for role, name in missing]
        wrong += [f"{role} {name} is not in it" for role, name in strangers]
        raise FedidsError(
            f"founding takes one request from each party in {folder / 'coordinator.toml'}, all at once: "
            + (", ".join(wrong) or "a party has two")
        )
    keepers = [parties["keeper", name] for name in settings.keepers]
    sites = tuple(parties["site", name] for name in settings.sites)
    charter = Charter.draw_up(
        Identity.load(folder).public,
        keepers,
        sites,
        settings.rules,
        settings.seed,
        settings.terms,
        parent_charter(folder, settings),
    )
    Genesis(charter=charter, founders=sites).write(folder / GENESIS_FILE)


def read_approvals(paths: Sequence[Path]) -> list[Signed]:
    return [read_file(path, SignedApproval).approval for path in paths]


def with_approvals(amendment: Kind, given: Sequence[Signed]) -> Kind:
    matching = tuple(a for a in given if a.read(Approval) == amendment.approval)
    return cast(Kind, amendment.model_copy(update={"approvals": matching}))


def _submit(folder: Path, change: Amendment) -> None:
    PendingAmendment(entry=change).write(folder / f"changes/{time.time_ns()}-{change.approval.action}.json")


def chain_of(folder: Path) -> Chain:
    chain = Chain(genesis_of(folder).charter)
    if not (folder / LEDGER_FILE).exists():
        return chain
    with open_to_read(folder / LEDGER_FILE) as store:
        return dispatch.skim(chain, map(Head.from_bytes, store.heads()), store.agreed_block)


def _recorded(folder: Path) -> list[entries.Entry]:
    """Read the amendments on this party's ledger."""
    if not (folder / LEDGER_FILE).exists():
        return []
    with open_to_read(folder / LEDGER_FILE) as store:
        heads = (
            h for h in map(Head.from_bytes, store.heads()) if h.kind in ("Membership", "Handover", "Upgrade")
        )
        return [dispatch.read_entry(head.kind, store.agreed_block(head.number).entry) for head in heads]
