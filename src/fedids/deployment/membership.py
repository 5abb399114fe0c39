"""Who is in the federation: founding it, and enrolling and revoking sites with the keepers' approval.

These run beside a live coordinator. They only read its ledger, and leave each approved change in its folder.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedids.core.errors import FedidsError
from fedids.deployment import certificates
from fedids.deployment.folders import require_role, settings_file, welcome_path
from fedids.deployment.papers import (
    FOUNDATION_FILE,
    Change,
    Consent,
    Foundation,
    Request,
    Welcome,
    foundation_of,
    read_paper,
)
from fedids.deployment.settings import FederationSettings, check_name, read_settings
from fedids.ledger import contracts, entries
from fedids.ledger.chain import Chain, Members
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Approval, Head, Membership
from fedids.ledger.store import LEDGER_FILE, Store
from fedids.secagg.identity import Card, Identity


@dataclass(frozen=True)
class Roll:
    """The members as the ledger and the changes that wait for it have them."""

    chain: Chain
    revoked: frozenset[str] = frozenset()

    def after(self, change: Membership) -> "Roll":
        chain, _ = contracts.change_members(self.chain, change, b"")
        return Roll(chain, self.revoked | {change.card.name} if change.action == "revoke" else self.revoked)

    def holds(self, change: Membership) -> bool:
        gone = change.card.name in self.revoked
        return gone or (change.action == "enrol" and change.card.name in self.chain.members.cards)


def pending_changes(folder: Path) -> list[Path]:
    return sorted((folder / "changes").glob("*.json"))


def roll_of(folder: Path) -> Roll:
    foundation = foundation_of(folder)
    roll = Roll(Chain(foundation.charter, members=Members({card.name: card for card in foundation.founders})))
    waiting = []
    for path in pending_changes(folder):
        try:
            waiting.append(read_paper(path, Change).entry)
        except FileNotFoundError:
            continue  # the coordinator has just put it on the ledger, which is read next
    for change in (*_recorded_changes(folder), *waiting):
        if not roll.holds(change):
            roll = roll.after(change)
    return roll


def enrol(folder: Path, requests: Sequence[Path], approvals: Sequence[Path] = ()) -> list[Path]:
    """Answer requests with welcomes. The first call founds the federation; a member's request renews it."""
    settings = read_settings(settings_file(folder, "coordinator"), FederationSettings)
    asking = [_read_request(folder, path) for path in requests]
    issued = [certificates.issue(folder, r.card.name, r.certificate_request.encode()) for r in asking]
    if not (folder / FOUNDATION_FILE).exists():
        _found(folder, settings, asking)
    foundation, roll, changes = foundation_of(folder), roll_of(folder), []
    for request in asking:
        card = request.card
        if card in foundation.charter.keepers or card in roll.chain.members.cards.values():
            continue
        if request.role == "keeper":
            raise FedidsError(f"{card.name} is not one of the charter's keepers, which never change")
        if card.name in roll.revoked:
            raise FedidsError(
                f"{card.name} was revoked, and its certificate has that name. Join under a new one."
            )
        changes.append(_approved("enrol", card, approvals))
        roll = roll.after(changes[-1])
    for change in changes:
        _submit(folder, change)
    return [
        Welcome(foundation=foundation, certificate=pem.decode()).write(welcome_path(folder, r.card.name))
        for r, pem in zip(asking, issued, strict=True)
    ]


def revoke(folder: Path, site: str, approvals: Sequence[Path]) -> None:
    require_role(folder, "coordinator")
    roll = roll_of(folder)
    change = _approved("revoke", roll.chain.members.card(site), approvals)
    roll.after(change)
    _submit(folder, change)


def approve_enrolment(folder: Path, request: Path) -> tuple[Card, Path]:
    require_role(folder, "keeper")
    return _approve(folder, "enrol", _read_request(folder, request).card)


def approve_revocation(folder: Path, site: str) -> tuple[Card, Path]:
    require_role(folder, "keeper")
    return _approve(folder, "revoke", roll_of(folder).chain.members.card(site))


def _approve(folder: Path, action: Literal["enrol", "revoke"], card: Card) -> tuple[Card, Path]:
    keeper = Identity.load(folder)
    consent = Consent(approval=entries.approve(keeper, foundation_of(folder).charter, action, card))
    return card, consent.write(folder / f"{action}-{card.name}-by-{keeper.name}.approval")


def _read_request(folder: Path, path: Path) -> Request:
    request = read_paper(path, Request)
    request.verify(certificates.credentials_of(folder).root.read_bytes())
    try:
        check_name(request.card.name)
    except ValueError as error:
        raise FedidsError(f"{path}: {error}") from None
    return request


def _found(folder: Path, settings: FederationSettings, requests: Sequence[Request]) -> None:
    cards = {(request.role, request.card.name): request.card for request in requests}
    named = [("keeper", name) for name in settings.keepers] + [("site", name) for name in settings.sites]
    missing, strangers = (
        [key for key in named if key not in cards],
        [key for key in cards if key not in named],
    )
    if missing or strangers or len(requests) != len(named):
        wrong = [f"{role} {name} is missing" for role, name in missing]
        wrong += [f"{role} {name} is not in it" for role, name in strangers]
        raise FedidsError(
            f"founding takes one request from each party in {folder / 'coordinator.toml'}, all at once: "
            + (", ".join(wrong) or "a party has two")
        )
    keepers = [cards["keeper", name] for name in settings.keepers]
    sites = tuple(cards["site", name] for name in settings.sites)
    charter = Charter.draw_up(Identity.load(folder).card, keepers, sites, settings.rules, settings.seed)
    Foundation(charter=charter, founders=sites).write(folder / FOUNDATION_FILE)


def _approved(action: Literal["enrol", "revoke"], card: Card, paths: Sequence[Path]) -> Membership:
    wanted = Approval(action=action, card=card.fingerprint)
    given = [read_paper(path, Consent).approval for path in paths]
    return Membership(
        action=action, card=card, approvals=tuple(a for a in given if a.read(Approval) == wanted)
    )


def _submit(folder: Path, change: Membership) -> None:
    Change(entry=change).write(folder / f"changes/{time.time_ns()}-{change.action}-{change.card.name}.json")


def _recorded_changes(folder: Path) -> list[Membership]:
    if not (folder / LEDGER_FILE).exists():
        return []
    with closing(Store(folder / LEDGER_FILE, writable=False)) as store:
        heads = map(Head.from_bytes, store.heads())
        blocks = [store.block(head.number) for head in heads if head.kind == Membership.__name__]
    return [Membership.from_bytes(block.entry) for block in blocks if block]
