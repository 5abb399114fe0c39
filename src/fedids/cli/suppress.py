"""`fedids suppress`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from fedids.cli.confirming import Yes, confirming
from fedids.cli.state import Folder, state_of
from fedids.core.errors import FedidsError
from fedids.core.text import printable

app = typer.Typer(
    help="Keep explained traffic from opening incidents, for a time.",
    no_args_is_help=True,
)


@app.command()
def add(
    state: Folder,
    reason: Annotated[str, typer.Option(help="Why this traffic is harmless.")],
    days: Annotated[float, typer.Option(help="How long until it expires, at most 3,650.")] = 30,
    incident: Annotated[str | None, typer.Option(metavar="ID", help="Take its host and family.")] = None,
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
) -> None:
    """Suppress flagged flows that match all that is given. A running detector obeys at once."""
    from fedids.detection.incidents.suppressions import Suppression
    from fedids.detection.incidents.triage import Triage
    from fedids.detection.store import Store

    if not 0 < days <= 3650:
        raise FedidsError("--days must be above 0 and at most 3,650")
    expires, family = datetime.now(UTC) + timedelta(days=days), family and family.lower()
    with Store(state_of(state)) as store, store.transaction(), confirming():
        triage = Triage(store)
        if incident is None:
            rules = [Suppression(reason, expires, host, peer, port, family, tenant=tenant)]
        elif (host, peer, port, family, tenant) == (None,) * 5:
            rules = triage.rules_for(triage.review(incident).incident, reason, expires)
        else:
            found = triage.review(incident).incident
            own_host, own_peer = (None, found.host) if found.role == "target" else (found.host, None)
            ends = host or own_host, peer or own_peer
            rules = [
                Suppression(
                    reason, expires, *ends, port, family or found.family, tenant=tenant or found.tenant
                )
            ]
        for rule in rules:
            print(f"Suppression {triage.suppress(rule, yes)} holds until {expires:%Y-%m-%d %H:%M} UTC.")


@app.command("list")
def list_all(state: Folder) -> None:
    """Show the suppressions, and how many flows each has matched."""
    from fedids.detection.store import Store

    with Store(state_of(state)) as store:
        rules = store.suppressions()
    for rule in rules:
        given = {name: getattr(rule, name) for name in ("host", "peer", "port", "family", "tenant")}
        matches = ", ".join(f"{name} {value}" for name, value in given.items() if value is not None)
        until = f"{'expired' if rule.expired else 'until'} {rule.expires:%Y-%m-%d %H:%M}"
        by = f" ({rule.author})" if rule.author else ""
        print(printable(f"{rule.id}  {matches}  {until}  {rule.flows:,} flows  {rule.reason}{by}"))
    if not rules:
        typer.echo("There are no suppressions.", err=True)


@app.command()
def remove(
    state: Folder, number: Annotated[int, typer.Argument(min=1, max=2**62, help="As listed.")]
) -> None:
    """Remove a suppression."""
    from fedids.detection.incidents.triage import Triage
    from fedids.detection.store import Store

    with Store(state_of(state)) as store, store.transaction():
        Triage(store).unsuppress(number)
