"""`fedids federation`: setting a federation up, and changing its members."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedids.cli.deployment.invitations import (
    ONE_KEEPER_EACH,
    approve_applicants,
    join_by_invitation,
    site_choices,
)
from fedids.cli.reading import Home
from fedids.cli.state import say
from fedids.core.errors import FedidsError
from fedids.core.text import counted

app = typer.Typer(
    help="Set up a federation of machines, and change its members.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="This party's folder.")]
CoordinatorFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's folder.")]
Replace = Annotated[str | None, typer.Option(metavar="KEEPER", help="The keeper that a new one replaces.")]
Fingerprint = Annotated[
    str | None,
    typer.Option(metavar="HEX", help="The fingerprint that you were told, in place of the question."),
]


def _party(folder: Path, role: Literal["coordinator", "keeper"]) -> Path:
    from fedids.deployment.folders import party_in

    return party_in(folder, role)


@app.command()
def init(
    file: Annotated[
        Path, typer.Argument(metavar="FEDERATION.toml", help="The address, parties and settings.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the folders and invitations go.")] = Path(),
) -> None:
    """Make the coordinator's folder, and an invitation for each organisation that has none yet."""
    from fedids.core.settings import read_settings
    from fedids.deployment.folders import init
    from fedids.deployment.joining.invitations import DAYS, init_organisations
    from fedids.deployment.joining.margins import describe_keepers, describe_sites
    from fedids.deployment.settings import FederationSettings

    settings = read_settings(file, FederationSettings)
    say(describe_keepers(len(settings.keepers)))
    say(describe_sites(len(settings.sites), settings.rules))
    if settings.organisations:
        centre, invitations = init_organisations(file, out)
        for path in invitations:
            print(path)
        say(
            f"Send each organisation its invitation, in private. It works once, within {DAYS} days."
            if invitations
            else "Every organisation has been invited. `fedids federation invite` makes a new invitation."
        )
        say(f"Unless it is running already, run: fedids up {centre.parent}")
        return
    made = init(file, out)
    for folder in made:
        print(folder)
    say(
        "Give each keeper and site its folder. Its operator then runs `fedids federation join DIR`."
        if made
        else f"Every party has joined, or has a folder in {out} already."
    )


@app.command()
def invite(
    folder: CoordinatorFolder,
    organisation: Annotated[str, typer.Argument(metavar="ORGANISATION")],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="The site that it will hold.")] = None,
    keeper: Annotated[str | None, typer.Option(metavar="NAME", help="The keeper that it will hold.")] = None,
    replace: Replace = None,
    days: Annotated[int, typer.Option(min=1, max=90, metavar="N", help="Until it expires.")] = 7,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the invitation goes.")] = Path(),
) -> None:
    """Invite a later member, or cancel an organisation's invitation with a new one."""
    from fedids.core.settings import check_settings
    from fedids.deployment.joining.invitations import invite
    from fedids.deployment.settings import Organisation

    holds = check_settings({"site": site, "keeper": keeper}, Organisation) if site or keeper else None
    print(invite(_party(folder, "coordinator"), organisation, out, holds, replace, days))
    say(f"Send it in private. It works once, within {counted(days, 'day')}.")
    if keeper:
        say(ONE_KEEPER_EACH)
    say("When a new member has used it, each keeper's operator runs `fedids federation approve DIR`.")


@app.command()
def join(
    folder: Annotated[
        Path, typer.Argument(metavar="INVITATION|DIR", help="An invitation, or a party's folder from `init`.")
    ],
    welcome: Annotated[
        Path | None, typer.Argument(metavar="[WELCOME]", help="The coordinator's answer, for DIR.")
    ] = None,
    logs: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A site's logs: a file, folder or pattern. Repeat it."),
    ] = None,
    epsilon: Annotated[
        str | None, typer.Option(metavar="N|off", help="The largest epsilon that the site accepts.")
    ] = None,
    home: Home = None,
    fingerprint: Fingerprint = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The organisation's folder. Default: its name.")
    ] = None,
) -> None:
    """Join with an invitation. With DIR, write a request to pass by hand, or accept its answer."""
    from fedids.deployment.folders import role_of
    from fedids.deployment.joining.by_files import accept_welcome, request_to_join
    from fedids.secagg.identity import Identity

    if not folder.is_dir() and welcome is None:
        join_by_invitation(folder, out, site_choices(logs, epsilon, home), fingerprint)
        return
    if logs or epsilon or home or fingerprint or out:
        raise FedidsError("those options are for an invitation. Name only its file.")
    if welcome is None:
        print(request_to_join(folder))
        say(f"Fingerprint: {Identity.load(folder).public.fingerprint}")
        say("Send this request to the coordinator's operator. It holds no secret.")
        return
    accepted = accept_welcome(folder, welcome)
    genesis = accepted.genesis
    for role, parties in (("keeper", accepted.charter.keepers), ("founder", genesis.founders)):
        for party in parties:
            print(f"{party.fingerprint}  {role} {party.name}")
    print(f"{genesis.charter.id}  the federation")
    if genesis.charter.terms:
        say(f"It was founded with these settings: {genesis.charter.terms}")
    say(
        "Confirm these fingerprints with their owners, not through the coordinator. "
        f"Then run: fedids {role_of(folder)} {folder}"
    )


@app.command()
def approve(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A keeper's folder.")],
    request: Annotated[
        Path | None,
        typer.Argument(metavar="[REQUEST]", help="A .proposal of settings, or a request that came by hand."),
    ] = None,
    revoke: Annotated[
        str | None, typer.Option(metavar="NAME", help="Approve this site's or keeper's removal.")
    ] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Approve this release's contracts.")] = False,
    keep_defence: Annotated[
        bool, typer.Option("--keep-defence", help="With --upgrade, do not move from sketch to blind.")
    ] = False,
    investigation: Annotated[
        bool, typer.Option("--investigation", help="Approve an investigation of the last training.")
    ] = False,
    replace: Replace = None,
    fingerprint: Fingerprint = None,
) -> None:
    """As a keeper's operator, approve those who ask to join, or another change that you name."""
    from fedids.deployment.investigating import WHAT_IT_REVEALS, approve_investigation
    from fedids.deployment.joining.membership import (
        approve_enrolment,
        approve_revocation,
        approve_settings,
        approve_upgrade,
    )

    folder = _party(folder, "keeper")
    if keep_defence and not upgrade:
        raise FedidsError("--keep-defence goes with --upgrade")
    if not (request or revoke or upgrade or investigation):
        approve_applicants(folder, replace, fingerprint)
        return
    if bool(request) + bool(revoke) + upgrade + investigation + bool(fingerprint) > 1:
        raise FedidsError(
            "give only one of a request, a proposal, --revoke, --upgrade, --investigation and --fingerprint"
        )
    if upgrade:
        change, path = approve_upgrade(folder, keep_defence)
        print(path)
        say(f"If you agree to {change.purpose}, send this to the coordinator's operator.")
        _tell_of_a_new_defence(folder, change.rules.defence)
        return
    if investigation:
        objected, path = approve_investigation(folder)
        print(path)
        say(f"{objected}. {WHAT_IT_REVEALS} Only sites that allow it take part.")
        say("If you accept that, send this to the coordinator's operator.")
        return
    if request and request.suffix == ".proposal":
        terms, path = approve_settings(folder, request)
        print(path)
        say(f"If you accept these settings, send this to the coordinator's operator: {terms}")
        return
    if request:
        asking, path = approve_enrolment(folder, request, replace)
        party = asking.party
        if asking.role == "keeper":
            say(ONE_KEEPER_EACH)
    else:
        party, path = approve_revocation(folder, revoke or "")
    print(path)
    say(f"If {party.name}'s fingerprint is {party.fingerprint}, send this to the coordinator's operator.")


@app.command()
def enrol(
    folder: CoordinatorFolder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Requests, and .approval files.")],
    replace: Replace = None,
) -> None:
    """Answer requests: all the founders' at once, later a new party's with the keepers' approvals."""
    from fedids.deployment.joining.membership import enrol

    approvals = [path for path in files if path.suffix == ".approval"]
    requests = [path for path in files if path not in approvals]
    if not requests:
        raise FedidsError("these are all approvals. Name the site's request too.")
    for welcome in enrol(_party(folder, "coordinator"), requests, approvals, replace):
        print(welcome)
    say("Send each party its welcome. Its operator then runs `fedids federation join DIR WELCOME`.")


@app.command()
def revoke(
    folder: CoordinatorFolder,
    words: Annotated[list[str], typer.Argument(metavar="[NAME] APPROVAL...")],
) -> None:
    """Remove a site or a keeper for good, with the keepers' approvals."""
    from fedids.deployment.joining.invitations import keepers_beside
    from fedids.deployment.joining.margins import describe_keepers, describe_sites
    from fedids.deployment.joining.membership import members_of, revoke, revoked_by

    folder, named = _party(folder, "coordinator"), words[0].replace("-", "").isalnum()
    approvals = [Path(word) for word in (words[1:] if named else words)]
    name = words[0] if named else revoked_by(folder, approvals)
    is_keeper = name in members_of(folder).chain.charter.keepers_by_name
    left = revoke(folder, name, approvals)
    if is_keeper:
        say(describe_keepers(len(left.charter.keepers)))
        say(f"The coordinator puts {name}'s removal on the ledger once no training is under way.")
        return
    if len(left.members.sites) <= left.rules.cohort:
        say(f"Warning: {describe_sites(len(left.members.sites), left.rules)}")
    for keeper in keepers_beside(folder, name):
        say(
            f"Warning: the same organisation still holds the keeper {keeper}. To remove that too, each "
            f"keeper's operator runs: fedids federation approve DIR --revoke {keeper}"
        )
    say(f"The coordinator puts {name}'s revocation on the ledger before its next round.")


@app.command()
def propose(folder: CoordinatorFolder) -> None:
    """Ask the keepers to approve the training settings that are now in coordinator.toml."""
    from fedids.deployment.joining.membership import propose_settings

    print(propose_settings(_party(folder, "coordinator")))
    say("Send this to the keepers' operators. Each runs `fedids federation approve DIR settings.proposal`.")


@app.command()
def adopt(
    folder: CoordinatorFolder, approvals: Annotated[list[Path], typer.Argument(metavar="APPROVAL...")]
) -> None:
    """Take the proposed settings for the next training, with the keepers' approvals."""
    from fedids.deployment.joining.membership import adopt_settings

    adopt_settings(_party(folder, "coordinator"), approvals)
    say("Restart the coordinator, unless you have done so since you edited its file.")


@app.command()
def upgrade(
    folder: CoordinatorFolder, approvals: Annotated[list[Path], typer.Argument(metavar="APPROVAL...")]
) -> None:
    """Move a federation that an earlier fedids founded to this release's contracts."""
    from fedids.deployment.joining.membership import upgrade

    folder = _party(folder, "coordinator")
    change = upgrade(folder, approvals)
    say("The coordinator puts the upgrade on the ledger as soon as it and the keepers are running.")
    _tell_of_a_new_defence(folder, change.rules.defence)


def _tell_of_a_new_defence(folder: Path, defence: str) -> None:
    from fedids.deployment.joining.enrolment import genesis_of

    if defence != genesis_of(folder).charter.rules.defence:
        say(
            f"With the defence {defence}, keepers check only an update's size, and sites judge the result. "
            f'A site trains again once its site.toml has accepted_defence = "{defence}" under [privacy].'
        )


@app.command()
def investigate(
    folder: CoordinatorFolder,
    approvals: Annotated[list[Path] | None, typer.Argument(metavar="APPROVAL...")] = None,
) -> None:
    """After an objection, train again without each site in turn, with the keepers' approvals."""
    from fedids.deployment.investigating import WHAT_IT_REVEALS, request_investigation

    request_investigation(_party(folder, "coordinator"), approvals or ())
    say(WHAT_IT_REVEALS)
    say("The coordinator begins it as soon as it is running and idle, among the sites that allow it.")


@app.command()
def train(folder: CoordinatorFolder) -> None:
    """Ask the coordinator for another training, outside its schedule."""
    from fedids.deployment.running.scheduler import request_training

    request_training(_party(folder, "coordinator"))
    say("The coordinator begins a training as soon as it is running and idle.")


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An organisation's folder, or a party's.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: a list, for an organisation.")] = False,
) -> None:
    """Show who is connected, the round and the last error.

    Exits with 1 if a party is down or cut off, its ledger is damaged, or a followed log is missing or silent.
    """
    from fedids.deployment.folders import parties_in, role_of
    from fedids.deployment.running.checked_status import check_status
    from fedids.reports.terminal.deployment import describe_status

    checked = [check_status(party) for party in parties_in(folder)]
    if as_json:
        found = [one.status.model_dump(mode="json") for one in checked]
        print(json.dumps(found[0] if role_of(folder) else found, indent=2))
    else:
        print("\n\n".join(describe_status(one.status, one.facts) for one in checked))
    raise typer.Exit(0 if all(one.is_well for one in checked) else 1)
