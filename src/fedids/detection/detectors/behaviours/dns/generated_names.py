"""Generated names: a host works through made-up domains, nearly all of which nobody has registered."""

from fedids.core.compiled import inlined
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add_distinct, has_member, sum_of, total

KIND = marks.kind(topics.GENERATED_NAMES, "botnet", marks.NO_PEER)


@inlined
def observe(windows: Windows, event: Record) -> None:
    thresholds = windows.thresholds
    existing = key_of(event, topics.EXISTING_DOMAINS, event.source)
    if event.flags & events.ANSWERED:
        add_distinct(windows, existing, event.peer, event, DAY)
    # A missing name in a domain that exists is a search suffix, a blocklist's answer or a typing mistake.
    if not event.flags & events.FAILED or has_member(windows, existing, event.peer, event):
        return
    summary = add_distinct(
        windows, key_of(event, topics.GENERATED_NAMES, event.source), event.peer, event, DAY
    )
    missing, strength = sum_of(summary.values), 0.0
    if missing >= thresholds.missing_domains and 2 * event.served < missing:
        # Whoever looks up names for many people, or checks senders, meets some dead domains too.
        share = 0.5 if event.roles & (roles.RESOLVER | roles.MAIL_SERVER | roles.GATEWAY) else 0.1
        if missing >= share * (missing + total(windows, existing, event, DAY)):
            strength, summary.figures[0] = 1.0 + (missing >= thresholds.many_missing_domains), missing
    marks.mark_if_found(windows, KIND, summary, event, strength, DAY)


def describe(facts: Facts) -> Description:
    domains = round(facts.figures[0])
    text = f"looked up {domains:,} domains that do not exist, in {facts.span}, such as {facts.domain}"
    suffix = (facts.domain or "").partition(".")[2]
    return Description(text, numbers={"domains": domains}, about=f"under .{suffix}")


BEHAVIOUR = Behaviour(
    "generated-names", "Generated names", KIND, describe, ("source", "dst_port"), teachable=False, size=0
)
