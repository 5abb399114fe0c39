"""The command `fedids traffic`, which shows the conversations that the detector remembers."""

import gc
import json
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.state import AsJson, Folder, print_table, say, say_if_more, state_of
from fedids.core.times import TO_THE_MINUTE

if TYPE_CHECKING:
    from fedids.detection.traffic.conversation import Conversation

_SHOWN, _IN_JSON = 50, 2000
_LARGE_BLOCK = 24 << 20


class Sort(StrEnum):
    reported = "reported"
    last = "last"
    first = "first"
    flows = "flows"
    sent = "sent"
    received = "received"


def traffic(
    folder: Folder,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="The source: an address, a network, an asset's or device's name, or a MAC.",
        ),
    ] = None,
    peer: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS|NAME", help="The destination: an address, a network, a domain or an asset."
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's traffic.")] = None,
    lookups: Annotated[
        bool, typer.Option("--lookups", help="Show DNS lookups in place of connections.")
    ] = False,
    sort: Annotated[
        Sort,
        typer.Option(
            case_sensitive=False, help="reported puts the strongest findings first, then the latest."
        ),
    ] = Sort.reported,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=10**9,
            help=f"The most to show. Default: {_SHOWN}, or with --json all if they are at most {_IN_JSON:,}.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the conversations that the detector remembers, and why each was or was not reported."""
    from fedids.core.addresses import end_in
    from fedids.detection.traffic import Traffic
    from fedids.detection.traffic.selection import check_end

    host, peer = (end and end_in(end) for end in (host, peer))
    check_end("--host", host)
    check_end("--peer", peer)
    # Once glibc has seen a large block freed, it keeps smaller ones in place of asking the kernel for each.
    bytes(_LARGE_BLOCK)
    answer = Traffic(state_of(folder)).search(
        host,
        peer,
        tenant,
        lookups or None,
        order=sort.value,
        limit=limit or _SHOWN,
        all_within=_IN_JSON if as_json and not limit else 0,
    )
    if as_json:  # one to a line, since indenting thousands takes longer than finding them
        lines = (json.dumps(vars(one), default=datetime.isoformat) for one in answer.conversations)
        print("[" + ",\n ".join(lines) + "]")
    elif answer.conversations:
        heading = ("host", "peer", "service", "first (UTC)", "last", "flows", "sent", "received", "why")
        print_table(heading, [_cells(one) for one in answer.conversations])
    elif answer.reach.since:
        say("No remembered conversation matches.")
    say_if_more(len(answer.conversations), answer.total)
    if host and not (peer or lookups or as_json):
        say("These are the host's own connections. --peer shows traffic to it, and --lookups its lookups.")
    say(str(answer.reach))
    gc.freeze()  # Python's last collection would be a tenth of this short run


def _cells(one: "Conversation") -> tuple[str, ...]:
    from fedids.detection.wording import size

    device = ", ".join(filter(None, [one.tenant and f"tenant {one.tenant}", one.host_name or one.mac]))
    name = one.name or (one.disputed_name and f"claims {one.disputed_name}")
    peer = (
        f"{name} {'via' if one.proxied else 'at'} {one.peer}"
        if name and one.peer not in (None, name)
        else None
    )
    return (
        f"{one.host} ({device})" if device else one.host,
        peer or one.peer or name or "",
        one.service,
        *(f"{time:{TO_THE_MINUTE}}" for time in (one.first, one.last)),
        f"{one.flows or one.lookups:,}",
        *("-" if count is None else size(count) for count in (one.sent, one.received)),
        f"{one.why} (incident {one.incident})" if one.incident else one.why,
    )
