"""The `fedids suppress` commands, which keep known harmless traffic from opening incidents."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from fedids.cli.confirming import DryRun, Yes, confirming
from fedids.cli.state import Folder, say, state_of
from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.core.times import TO_THE_MINUTE, in_words

app = typer.Typer(
    help="Keep explained traffic from opening incidents, for a time.",
    no_args_is_help=True,
)


@app.command()
def add(
    state: Folder,
    reason: Annotated[str, typer.Option(help="Why this traffic is harmless.")],
    days: Annotated[float, typer.Option(help="How long until it expires, at most 3,650.")] = 30,
    incident: Annotated[
        str | None, typer.Option(metavar="ID", help="Cover this incident's findings.")
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The source, or its network.")] = None,
    peer: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS|NAME", help="The destination, its network, its name, or '*.DOMAIN'."),
    ] = None,
    port: Annotated[int | None, typer.Option(help="The destination port.")] = None,
    family: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as scan, botnet or anomaly.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's flows.")] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
) -> None:
    """Suppress the flagged flows that match every option given.

    It first shows what the rule would have covered.
    """
    from fedids.detection.incidents.cases import Case, find
    from fedids.detection.incidents.triage.coverage import coverage_of
    from fedids.detection.incidents.triage.decisions import Triage
    from fedids.detection.incidents.triage.suppressions import Suppression, Unconfirmed
    from fedids.detection.store.database import Store

    if not 0 < days <= 3650:
        raise FedidsError("--days must be above 0 and at most 3,650")
    expires, family = datetime.now(UTC) + timedelta(days=days), family and family.lower()
    with Store(state_of(state)) as store, confirming():
        triage, found = Triage(store), None if incident is None else find(store, incident)
        if isinstance(found, Case):
            raise FedidsError(f"{incident} is a case. Give the id of one of its incidents.")
        if not found:
            rules = [Suppression(reason, expires, host, peer, port, family, tenant=tenant)]
        elif any(option is not None for option in (host, peer, port, family, tenant)):
            # The incident supplies the host, the family and the tenant where no option does.
            own_host, own_peer = (None, found.host) if found.role == "target" else (found.host, None)
            match = host or own_host, peer or own_peer, port, family or found.family
            rules = [Suppression(reason, expires, *match, tenant=tenant or found.tenant)]
        elif not (rules := triage.rules_for(found, reason, expires)):
            raise FedidsError("this incident has no host or peer to match. Suppress a network instead.")
        for rule in rules:
            say(f"The rule covers {rule.scope}.")
        say(str(coverage_of(rules, store)))
        if tenant and tenant not in (store.note("settings") or {}).get("tenants", ()):
            say(f"The detector has no tenant named {tenant}, so the rule matches nothing until it does.")
        if dry_run:
            try:
                for rule in rules:
                    rule.check_width(yes)
            except Unconfirmed as error:
                say(f"It needs --yes: {error}.")
            return
        with store.transaction():
            numbers = [triage.suppress(rule, yes) for rule in rules]
    for number in numbers:
        print(f"Suppression {number} holds until {in_words(expires)}.")


@app.command("list")
def list_all(state: Folder) -> None:
    """Show the suppressions, and how many flows each has matched."""
    from fedids.detection.store.database import Store

    with Store(state_of(state)) as store:
        rules = store.suppressions()
    for rule in rules:
        given = {name: getattr(rule, name) for name in ("host", "peer", "port", "family", "tenant")}
        matches = ", ".join(f"{name} {value}" for name, value in given.items() if value is not None)
        matches = rule.scope if rule.finding else matches
        until = f"{'expired' if rule.expired else 'until'} {rule.expires:{TO_THE_MINUTE}}"
        by = f" ({rule.author})" if rule.author else ""
        print(printable(f"{rule.id}  {matches}  {until}  {rule.flows:,} flows  {rule.reason}{by}"))
    if not rules:
        say("There are no suppressions.")


@app.command()
def remove(
    state: Folder,
    number: Annotated[int, typer.Argument(min=1, max=2**62, help="The number that `list` shows.")],
) -> None:
    """Remove a suppression."""
    from fedids.detection.incidents.triage.decisions import Triage
    from fedids.detection.store.database import Store

    with Store(state_of(state)) as store, store.transaction():
        Triage(store).unsuppress(number)
