"""Attacks that a web server's log shows: probing for pages, injection, and one login after another."""

from fedids.core.compiled import inlined
from fedids.core.text import counted, listed
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.system_logs.reporting import (
    SECONDS,
    mark_if_found,
    strength_of,
    where,
)
from fedids.detection.ingest import events, requests
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add, add_distinct, sum_of, total

PROBING = marks.kind(topics.WEB_PROBING, "web-attack")
INJECTION = marks.kind(topics.INJECTION, "web-attack")
LOGIN_POSTS = marks.kind(topics.LOGIN_POSTS, "brute-force")
# The figures are the distinct requests, those of them that count for more, and the traits of all.
_COUNT, _SERIOUS, _TRAITS = range(3)


@inlined
def observe(windows: Windows, event: Record, detail: Record) -> None:
    if detail.traits & requests.INJECTED:
        _observe_injection(windows, event, detail)
    elif detail.traits & (requests.MISSING | requests.SENSITIVE):
        _observe_probe(windows, event, detail)
    elif detail.traits & requests.PROCESSED:
        add(windows, key_of(event, topics.SERVED_PAGES, event.source), event, HOUR, 1.0)
    # Where the answer says that a login failed, those failures are counted instead.
    if detail.traits & requests.POSTS_A_LOGIN and not event.flags & events.SUSPECT:
        _observe_post(windows, event, detail)


@inlined
def _count(windows: Windows, topic: int, event: Record, detail: Record, seconds: float, counts: int) -> float:
    """Return the number of the source's distinct pages in a window. This one is added if it `counts`."""
    key = key_of(event, topic, event.source)
    if counts:
        add_distinct(windows, key, detail.page, event, seconds)
    return total(windows, key, event, seconds)


@inlined
def _observe_probe(windows: Windows, event: Record, detail: Record) -> None:
    thresholds = windows.thresholds
    summary = add_distinct(windows, key_of(event, topics.WEB_PROBING, event.source), detail.page, event, DAY)
    sensitive = _count(
        windows, topics.SENSITIVE_PAGES, event, detail, DAY, detail.traits & requests.SENSITIVE
    )
    missing = _count(windows, topics.MISSING_PAGES, event, detail, HOUR, detail.traits & requests.MISSING)
    served = total(windows, key_of(event, topics.SERVED_PAGES, event.source), event, HOUR)
    summary.figures[_COUNT], summary.figures[_SERIOUS] = sum_of(summary.values), sensitive
    is_search = missing >= max(thresholds.missing_pages, thresholds.failed_share * (missing + served))
    strength = strength_of(event, summary.figures[_COUNT] >= thresholds.large_scan)
    mark_if_found(
        windows,
        PROBING,
        summary,
        event,
        detail,
        strength * (is_search or sensitive >= thresholds.sensitive_pages),
    )


@inlined
def _observe_injection(windows: Windows, event: Record, detail: Record) -> None:
    thresholds = windows.thresholds
    summary = add_distinct(windows, key_of(event, topics.INJECTION, event.source), detail.page, event, DAY)
    figures = summary.figures
    figures[_COUNT], figures[_TRAITS] = sum_of(summary.values), int(figures[_TRAITS]) | detail.traits
    is_processed = detail.traits & requests.PROCESSED
    figures[_SERIOUS] = _count(windows, topics.PROCESSED_INJECTIONS, event, detail, DAY, is_processed)
    strength = strength_of(event, figures[_SERIOUS] >= thresholds.processed_injections)
    mark_if_found(
        windows, INJECTION, summary, event, detail, strength * (figures[_COUNT] >= thresholds.injections)
    )


@inlined
def _observe_post(windows: Windows, event: Record, detail: Record) -> None:
    summary = add(windows, key_of(event, topics.LOGIN_POSTS, event.source), event, DAY, 1.0)
    burst = add(windows, key_of(event, topics.POST_BURSTS, event.source), event, 10 * MINUTE, 1.0)
    summary.figures[_COUNT] = sum_of(summary.values)
    strength = strength_of(event, False) * (sum_of(burst.values) >= windows.thresholds.login_posts)
    mark_if_found(windows, LOGIN_POSTS, summary, event, detail, strength)


def _described(facts: Facts, what: str, more: str) -> Description:
    text = f"{what}{where(facts)} in {wording.span(facts.figures[SECONDS])}, such as '{facts.example}'{more}"
    return Description(text, facts.dst_ip or None, facts.port, numbers={"requests": facts.figures[_COUNT]})


def _describe_probing(facts: Facts) -> Description:
    pages, sensitive = map(round, facts.figures[:2])
    more = f"; {sensitive:,} would give away secrets or control" if sensitive else ""
    return _described(facts, f"asked in vain for {counted(pages, 'page')}", more)


def _describe_injection(facts: Facts) -> Description:
    count, processed, traits = map(round, facts.figures[:3])
    kinds = [
        name for place, name in enumerate(requests.INJECTIONS) if traits & requests.FIRST_INJECTION << place
    ]
    what = f"{counted(count, 'different attempt')} at {listed(kinds, len(kinds))} injection"
    return _described(facts, what, f"; the server processed {processed:,}")


def _describe_posts(facts: Facts) -> Description:
    return _described(facts, f"{counted(round(facts.figures[_COUNT]), 'post')} to a login page", "")


BEHAVIOURS = (
    Behaviour("web-probing", "Web probing", PROBING, _describe_probing, size=_COUNT),
    Behaviour("injection", "Injection attempts", INJECTION, _describe_injection, size=_COUNT),
    Behaviour("login-posts", "Password guessing", LOGIN_POSTS, _describe_posts, size=_COUNT),
)
