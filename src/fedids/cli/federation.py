"""`fedids federation`: setting a federation up, and changing its members."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedids.core.errors import FedidsError

app = typer.Typer(
    help="Set up a federation of machines, and change its members.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="This party's folder.")]
CoordinatorFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's folder.")]
Replace = Annotated[str | None, typer.Option(metavar="KEEPER", help="The keeper that a new one replaces.")]


def _tell(text: str) -> None:
    print(text, file=sys.stderr)


@app.command()
def init(
    file: Annotated[
        Path, typer.Argument(metavar="FEDERATION.toml", help="The address, parties and settings.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the folders go.")] = Path(),
) -> None:
    """Make a folder for each party that has none yet."""
    from fedids.core.settings import read_settings
    from fedids.deployment.folders import init
    from fedids.deployment.margins import describe_keepers, describe_sites
    from fedids.deployment.settings import FederationSettings

    made, settings = init(file, out), read_settings(file, FederationSettings)
    _tell(describe_keepers(len(settings.keepers)))
    _tell(describe_sites(len(settings.sites), settings.rules))
    for folder in made:
        print(folder)
    _tell(
        "Give each keeper and site its folder. Its operator then runs `fedids federation join DIR`."
        if made
        else f"Every party has joined, or has a folder in {out} already."
    )


@app.command()
def join(
    folder: Folder,
    welcome: Annotated[
        Path | None, typer.Argument(metavar="[WELCOME]", help="The coordinator's answer.")
    ] = None,
) -> None:
    """Make this party's keys and its request to join or renew; or accept the answer."""
    from fedids.deployment.folders import role_of
    from fedids.deployment.joining import accept_welcome, request_to_join
    from fedids.secagg.identity import Identity

    if welcome is None:
        print(request_to_join(folder))
        _tell(f"Fingerprint: {Identity.load(folder).public.fingerprint}")
        _tell("Send this request to the coordinator's operator. It holds no secret.")
        return
    accepted = accept_welcome(folder, welcome)
    genesis = accepted.genesis
    for role, parties in (("keeper", accepted.charter.keepers), ("founder", genesis.founders)):
        for party in parties:
            print(f"{party.fingerprint}  {role} {party.name}")
    print(f"{genesis.charter.id}  the federation")
    if genesis.charter.terms:
        _tell(f"It was founded with these settings: {genesis.charter.terms}")
    _tell(
        "Confirm these fingerprints with their owners, not through the coordinator. "
        f"Then run: fedids {role_of(folder)} {folder}"
    )


@app.command()
def approve(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A keeper's folder.")],
    request: Annotated[
        Path | None,
        typer.Argument(metavar="[REQUEST]", help="A request to join, or a .proposal of settings."),
    ] = None,
    revoke: Annotated[str | None, typer.Option(metavar="SITE", help="Approve this site's removal.")] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Approve this release's contracts.")] = False,
    replace: Replace = None,
) -> None:
    """As a keeper's operator, approve a change of members or settings, or the ledger's upgrade."""
    from fedids.deployment.membership import (
        approve_enrolment,
        approve_revocation,
        approve_settings,
        approve_upgrade,
    )

    if bool(request) + bool(revoke) + upgrade != 1:
        raise FedidsError(
            "name either a site's request, a proposal, a site to revoke with --revoke, or --upgrade"
        )
    if upgrade:
        print(approve_upgrade(folder))
        _tell("Send this to the coordinator's operator.")
        return
    if request and request.suffix == ".proposal":
        terms, path = approve_settings(folder, request)
        print(path)
        _tell(f"If you accept these settings, send this to the coordinator's operator: {terms}")
        return
    party, path = (
        approve_enrolment(folder, request, replace) if request else approve_revocation(folder, revoke or "")
    )
    print(path)
    _tell(f"If {party.name}'s fingerprint is {party.fingerprint}, send this to the coordinator's operator.")


@app.command()
def enrol(
    folder: CoordinatorFolder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Requests, and .approval files.")],
    replace: Replace = None,
) -> None:
    """Answer requests: all the founders' at once, later a new party's with the keepers' approvals."""
    from fedids.deployment.membership import enrol

    approvals = [path for path in files if path.suffix == ".approval"]
    requests = [path for path in files if path not in approvals]
    if not requests:
        raise FedidsError("these are all approvals. Name the site's request too.")
    for welcome in enrol(folder, requests, approvals, replace):
        print(welcome)
    _tell("Send each party its welcome. Its operator then runs `fedids federation join DIR WELCOME`.")


@app.command()
def revoke(
    folder: CoordinatorFolder,
    site: Annotated[str, typer.Argument(metavar="SITE")],
    approvals: Annotated[list[Path] | None, typer.Argument(metavar="APPROVAL...")] = None,
) -> None:
    """Remove a site for good, with the keepers' approvals."""
    from fedids.deployment.margins import describe_sites
    from fedids.deployment.membership import revoke

    left = revoke(folder, site, approvals or ())
    if len(left.members.sites) <= left.rules.cohort:
        _tell(f"Warning: {describe_sites(len(left.members.sites), left.rules)}")
    _tell(f"The coordinator puts {site}'s revocation on the ledger before its next round.")


@app.command()
def propose(folder: CoordinatorFolder) -> None:
    """Ask the keepers to approve the training settings that are now in coordinator.toml."""
    from fedids.deployment.membership import propose_settings

    print(propose_settings(folder))
    _tell("Send this to the keepers' operators. Each runs `fedids federation approve DIR settings.proposal`.")


@app.command()
def adopt(
    folder: CoordinatorFolder, approvals: Annotated[list[Path], typer.Argument(metavar="APPROVAL...")]
) -> None:
    """Take the proposed settings for the next training, with the keepers' approvals."""
    from fedids.deployment.membership import adopt_settings

    adopt_settings(folder, approvals)
    _tell("Restart the coordinator, unless you have done so since you edited its file.")


@app.command()
def upgrade(
    folder: CoordinatorFolder, approvals: Annotated[list[Path], typer.Argument(metavar="APPROVAL...")]
) -> None:
    """Move a federation that an earlier fedids founded to this release's contracts."""
    from fedids.deployment.membership import upgrade

    upgrade(folder, approvals)
    _tell("The coordinator puts the upgrade on the ledger as soon as it and the keepers are running.")


@app.command()
def train(folder: CoordinatorFolder) -> None:
    """Ask the coordinator for another training, outside its schedule."""
    from fedids.deployment.scheduler import request_training

    request_training(folder)
    _tell("The coordinator begins a training as soon as it is running and idle.")


@app.command()
def status(
    folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False
) -> None:
    """Show who is connected, the round and the last error."""
    from fedids.deployment.status import read_status
    from fedids.reports.deployment import describe_status

    found = read_status(folder)
    print(found.model_dump_json(indent=2) if as_json else describe_status(found))
