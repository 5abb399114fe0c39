"""The `fedids response` commands, which decide on actions and enforce them."""

from contextlib import ExitStack
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.state import AsJson, Folder, print_json, print_table, say, state_of
from fedids.cli.stopping import until_stopped
from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.core.text import counted, printable
from fedids.core.times import TO_THE_MINUTE, in_words

if TYPE_CHECKING:
    from fedids.outputs.response.enforcing import EnforcerFactory
    from fedids.outputs.response.responder import Responder

app = typer.Typer(
    help="List, approve, undo and enforce blocks and isolations.", no_args_is_help=True, rich_markup_mode=None
)

Id = Annotated[str, typer.Argument(metavar="ID", help="The action's id, as `list` shows it.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Your reason, for the action's history.")]


@app.command("list")
def list_actions(folder: Folder, as_json: AsJson = False) -> None:
    """Show the active actions, then the proposed ones, then those that have ended."""
    with _responder(folder) as responder:
        problem, actions = responder.refresh(), responder.actions()
        if responder.store.read_only:
            say(f"{folder} is read-only, so newer incidents and verdicts have not reached the actions.")
    if as_json:
        print_json([action.to_dict() for action in actions])
    elif actions:
        rows = [
            (
                one.id,
                one.state,
                one.title,
                f"{one.expires:{TO_THE_MINUTE}}",
                str(sum(not ground.lost for ground in one.grounds) + one.more_grounds),
                shorten(one.reason, 70, placeholder=" ...") + (" (!)" if one.cautions else ""),
            )
            for one in actions
        ]
        print_table(("id", "state", "action", "until (UTC)", "grounds", "why"), rows)
        if any(one.cautions for one in actions):
            say(f"(!) has cautions. See: fedids response show {folder} ID")
    else:
        say("There are no actions. Evidence of high severity and listed addresses propose them.")
    if problem:
        raise FedidsError(problem)


@app.command()
def show(folder: Folder, id: Id) -> None:
    """Show an action's grounds, its cautions and who decided what."""
    with _responder(folder) as responder:
        responder.refresh()
        action = responder.action(id)
        grounds = responder.store.grounds(action.id)
    lines = [f"{action.title}: {action.state}, until {in_words(action.expires)}"]
    for ground in grounds:
        what = f"Incident {ground.incident}" if ground.incident else "Listing"
        lost = f" (no longer a ground, since {ground.lost})" if ground.lost else ""
        lines.append(f"{what}{lost}: {ground.reason}" if ground.reason else f"{what}{lost}")
    lines += [f"Caution: {caution}" for caution in action.cautions]
    for one in action.history:
        why = f": {one.reason}" if one.reason and one.event != "proposed" else ""
        lines.append(f"  {one.time:{TO_THE_MINUTE}}  {one.event} by {one.author}{why}")
    print("\n".join(map(printable, lines)))


@app.command()
def approve(
    folder: Folder,
    id: Id,
    reason: Reason = "",
    hours: Annotated[float | None, typer.Option(metavar="N", help="How long it lasts. Default: 24.")] = None,
) -> None:
    """Make a proposed action active, or with --hours give an active one a new length."""
    with _responder(folder) as responder:
        action = responder.approve(id, local_user(), reason, hours)
        print(f"{action.title}: active until {in_words(action.expires)}.")
        for caution in action.cautions:
            say(f"Caution: {caution}")
        if not responder.enforcers():
            say("No enforcer is running, so nothing is blocked yet. See: fedids response enforce --help")


@app.command()
def undo(folder: Folder, id: Id, reason: Reason = "") -> None:
    """End an active action, or decline a proposed one."""
    with _responder(folder) as responder:
        action = responder.undo(id, local_user(), reason)
    print(f"{action.title}: {action.history[-1].event}.")


@app.command()
def replay(
    folder: Folder,
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="A policy file in TOML.")],
    as_json: AsJson = False,
) -> None:
    """Show what a policy would have blocked among the stored incidents. This changes nothing."""
    from fedids.core.settings import read_settings
    from fedids.outputs.response import replay
    from fedids.outputs.response.policy import ResponsePolicy

    rules = read_settings(policy, ResponsePolicy)
    with _responder(folder) as responder:
        outcomes = replay.replay(rules, responder.incidents, responder.site())
    if as_json:
        print_json([outcome.to_dict() for outcome in outcomes])
    elif outcomes:
        rows = [
            (
                f"{one.incident.last:{TO_THE_MINUTE}}",
                one.address,
                one.incident.family,
                one.incident.verdict or "open",
                f"left to a person: {one.obstacle}" if one.obstacle else "blocked",
            )
            for one in outcomes
        ]
        print_table(("time (UTC)", "address", "family", "verdict", "outcome"), rows)
    verdicts = [one.incident.verdict for one in outcomes if not one.obstacle]
    say(
        f"{counted(len(verdicts), 'block')}, of which {verdicts.count('false'):,} for incidents marked false."
    )


@app.command()
def enforce(
    folder: Folder,
    nftables: Annotated[
        bool, typer.Option("--nftables", help="Drop packets on this machine. Needs CAP_NET_ADMIN.")
    ] = False,
    serve: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Serve /block.txt, /isolate.txt, /names.txt and /names.rpz, on loopback by default.",
        ),
    ] = None,
    webhook: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Post starts and ends, signed with FEDIDS_WEBHOOK_SECRET."),
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="PEM", help="The webhook's certificate authority.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Enforce the present actions, and exit.")] = False,
) -> None:
    """Keep firewalls, resolvers and orchestrators in step with the active actions."""
    from fedids.outputs.http_server import listen
    from fedids.outputs.response import enforcing
    from fedids.outputs.response.enforcers.lists import Lists
    from fedids.outputs.response.enforcers.nftables import Nftables
    from fedids.outputs.response.enforcers.webhook import Webhook
    from fedids.outputs.sinks.sink import Destination

    if not (nftables or serve or webhook):
        raise FedidsError("give an enforcer: --nftables, --serve or --webhook")
    if once and serve:
        raise FedidsError("--serve must keep running. Leave out --once.")
    stop = until_stopped()
    enforcers: list[EnforcerFactory] = [lambda _: Nftables()] if nftables else []
    if webhook:
        enforcers.append(lambda own: Webhook(Destination(webhook, ca_file), own.store))
    with _responder(folder) as responder, ExitStack() as stack:
        if responder.store.read_only:
            raise FedidsError(f"{folder} is read-only, so its actions cannot be kept up to date and enforced")
        problem = responder.refresh()
        if once:
            for enforcer in [factory(responder) for factory in enforcers]:
                enforcing.enforce(responder, enforcer)
            print(f"Enforced {counted(responder.counts()['active'], 'action')}.")
            if problem:
                raise FedidsError(problem)
            return
        if nftables:  # retrying cannot cure a lack of privilege, so that must fail now
            enforcing.enforce(responder, Nftables())
        if serve:
            lists = Lists(responder.store)
            enforcers.append(lambda _: lists)
            stack.enter_context(listen(serve, "address lists", lists))
        enforcing.run(lambda: _responder(folder), enforcers, stop)


def _responder(folder: Path) -> "Responder":
    from fedids.deployment.response import open_responder

    return open_responder(state_of(folder))
