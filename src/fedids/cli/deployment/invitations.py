"""Joining and approving by invitation, where a person compares a fingerprint before anything is trusted."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fedids.cli.state import say
from fedids.core.errors import FedidsError

if TYPE_CHECKING:
    from fedids.deployment.folders import SiteChoices


ONE_KEEPER_EACH = "Make sure that its owner controls no other keeper: any two can read every site's update."


def site_choices(
    logs: list[Path] | None, epsilon: str | None, home: list[str] | None
) -> "SiteChoices | None":
    from fedids.deployment.folders import SiteChoices
    from fedids.detection.ingest.addresses import Home

    if not (logs or epsilon or home):
        return None
    if not (logs and epsilon):
        raise FedidsError("a site needs both --logs PATH and --epsilon, which is a number or off")
    Home(home or ())
    paths = tuple(str(path.expanduser().absolute()) for path in logs)
    return SiteChoices(paths, None if epsilon.lower() == "off" else _positive(epsilon), tuple(home or ()))


def join_by_invitation(
    path: Path, out: Path | None, choices: "SiteChoices | None", fingerprint: str | None
) -> None:
    from fedids.deployment.joining.applying import Joiner
    from fedids.deployment.joining.invitations import read_invitation

    invitation = read_invitation(path)
    folder = out or Path(invitation.organisation)
    joiner = Joiner(invitation, folder, choices)
    say(f"The keys of {invitation.holds} are in {folder}. `fedids up {folder}` can run from now on.")
    say(f"If a keeper's operator asks, your fingerprint is {_spaced(joiner.application.fingerprint)}")
    welcomes = joiner.wait(lambda reason: say(f"{reason} You may stop this, and run it again later."))
    genesis, own = welcomes[0].genesis, [request.party for request in joiner.application.requests]
    for role, parties in (("keeper", welcomes[0].charter.keepers), ("founder", genesis.founders)):
        for party in parties:
            yours = " (yours)" if party in own else ""
            print(f"{party.fingerprint}  {role} {party.name}{yours}")
    print(f"{genesis.charter.id}  the federation", flush=True)
    if fingerprint or not joiner.is_member:
        say(f"It was founded with these settings: {genesis.charter.terms or 'none'}")
        question = (
            "Call the other organisations, and not through the coordinator. Does each keeper and founder "
            "above have an owner who sees this fingerprint of the federation?"
        )
        if not _confirmed(question, genesis.charter.id, fingerprint):
            raise FedidsError(
                "the federation's fingerprint is not confirmed, so this organisation has not joined. "
                "Compare it, and run this again. If the others see another, do not join: the coordinator or "
                "an invitation is in the wrong hands, and the founders must start again in new folders."
            )
    joiner.accept(welcomes)
    say(f"Joined. Unless it is running already, run: fedids up {folder}")


def approve_applicants(keeper: Path, replacing: str | None, fingerprint: str | None) -> None:
    from fedids.deployment.joining.applying import applicants, approve_applicant

    waiting, approved = applicants(keeper), 0
    if not waiting:
        raise FedidsError(
            "nobody waits for this keeper's approval. To approve something else, name a request or a "
            "proposal, a member to remove with --revoke, --investigation or --upgrade."
        )
    for applicant in waiting:
        print(f"{applicant.fingerprint}  {applicant}", flush=True)
        if any(request.role == "keeper" for request in applicant.requests):
            say(ONE_KEEPER_EACH)
        question = (
            f"Call {applicant.organisation}, and not through the coordinator. Does it see this fingerprint?"
        )
        if _confirmed(question, applicant.fingerprint, fingerprint):
            approve_applicant(keeper, applicant, replacing)
            say(f"Approved {applicant}.")
            approved += 1
    if not approved:
        raise FedidsError("no fingerprint is confirmed, so nothing was approved")


def _confirmed(question: str, fingerprint: str, given: str | None) -> bool:
    if given is not None:
        return "".join(given.lower().replace(":", "").split()) == fingerprint
    print(f"\n{question}\n\n    {_spaced(fingerprint)}\n\n[yes/no] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _spaced(fingerprint: str) -> str:
    """Write a fingerprint in groups of four, to be read aloud."""
    return " ".join(fingerprint[at : at + 4] for at in range(0, len(fingerprint), 4))


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise FedidsError(f"--epsilon is {text!r}. Give a number above 0, or off.")
