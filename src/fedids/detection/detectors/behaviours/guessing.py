"""Password guessing: many short, alike connections to a login service."""

from fedids.core.compiled import inlined
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.incidents.triage.scopes import SESSION
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY, HOUR
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import find, key_of, mix
from fedids.detection.state.tables.windows import Windows, add, sum_of

KIND = marks.kind(topics.GUESSING, "brute-force", marks.ONE_PEER | marks.FADES_WITH_AGE)
_LOGINS = ports.REMOTE_LOGINS | ports.ROUTINE_LOGINS
# The figures are:
# - the tries in the day, and the most in an hour;
# - the usual bytes of a try, and the share of tries that have about those;
# - whether there has been a real session, and its bytes and seconds if it followed the tries.
_TRIES, _FASTEST, _USUAL, _ALIKE, _HAD_SESSION, SESSION_BYTES, _SESSION_SECONDS = range(7)
# A job that logs in with a key many times, and then copies a file, looks the same. So this is never critical.
_SESSION = 0.5


@inlined
def count_transfers(windows: Windows, event: Record) -> None:
    """Count an FTP client's data connections, in either direction. They show that it has logged in."""
    if not (events.is_tcp(event) and event.flags & events.ANSWERED):
        return
    if event.dst_port == ports.FTP or event.dst_port >= ports.HIGH:
        key = key_of(
            event, topics.TRANSFERS, mix(min(event.source, event.target), max(event.source, event.target))
        )
        if event.dst_port == ports.FTP:
            event.served = sum_of(add(windows, key, event, DAY, 0.0).values)
        elif find(windows.summaries, key, event.end).expires != 0:
            add(windows, key, event, DAY, 1.0)


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count a connection to a login service as a try or a real session, and mark it if it follows
    many tries.
    """
    thresholds = windows.thresholds
    # A monitor's check reads the banner and leaves, without sending enough for a password.
    if (
        not event.flags & ports.LOGIN
        or event.flags & events.FAILED
        or event.sent < thresholds.least_try_bytes
    ):
        return
    size, seconds = known(event.sent) + known(event.received), event.end - event.start
    is_try = (
        not event.sent > thresholds.most_try_bytes
        and size <= 2 * thresholds.most_try_bytes
        and seconds <= thresholds.try_seconds
    )
    summary = add(windows, key_of(event, topics.GUESSING, event.conversation), event, DAY, 1.0 * is_try)
    figures, tries = summary.figures, sum_of(summary.values)
    lately = _count_try(windows, figures, event, tries, size) if is_try else 0.0
    remote, strength = event.flags & ports.REMOTE_LOGIN != 0, 0.0
    guessing = tries >= max(thresholds.tries_before_success, 0.8 * (sum_of(summary.flows) + 1))
    guessing &= event.dst_port != ports.FTP or 2 * event.served < tries
    if guessing and figures[_FASTEST] >= thresholds.tries_an_hour and (remote or figures[_ALIKE] >= 0.8):
        strength = 2.0 if lately >= thresholds.tries_an_hour or summary.strength else 0.0
    if guessing and not strength and remote and tries >= thresholds.tries_a_day and figures[_ALIKE] >= 0.5:
        strength = 1.0
    long = seconds >= thresholds.session_seconds and size >= 2 * figures[_USUAL]
    if (
        not is_try
        and not figures[_HAD_SESSION]
        and (long or size >= thresholds.session_ratio * figures[_USUAL])
    ):
        # Only the first session can follow a guess, since whoever has logged in before has the password.
        figures[_HAD_SESSION] = True
        if guessing and (remote or strength):
            figures[SESSION_BYTES], figures[_SESSION_SECONDS] = size, seconds
            strength = max(strength + _SESSION, 2.0)
    elif strength and figures[SESSION_BYTES]:
        strength = max(strength + _SESSION, 2.0)
    if marks.mark_if_found(windows, KIND, summary, event, strength, DAY) and figures[SESSION_BYTES]:
        marks.latest_mark(windows).grouping = marks.OWN


@inlined
def _count_try(windows: Windows, figures: Record, event: Record, tries: float, size: float) -> float:
    """Update the figures with one try of this size, and return the number of tries in the last hour."""
    thresholds = windows.thresholds
    lately = sum_of(
        add(windows, key_of(event, topics.TRIES_AN_HOUR, event.conversation), event, HOUR, 1.0).values
    )
    figures[_TRIES], figures[_FASTEST] = tries, max(figures[_FASTEST], lately)
    # The usual size follows the median, in steps that shrink as the tries add up.
    usual, pace = figures[_USUAL] or size, 1 / min(max(tries, 1), 50)
    figures[_ALIKE] += pace * ((abs(size - usual) <= thresholds.same_size * usual) - figures[_ALIKE])
    figures[_USUAL] = min(max(size, usual / (1 + pace)), usual * (1 + pace))
    return lately


def describe(facts: Facts) -> Description:
    figures = facts.figures
    tries, fastest = round(figures[_TRIES]), round(figures[_FASTEST])
    text = (
        f"{tries:,} short {_LOGINS[facts.port or 0]} connections to {facts.service} in {facts.span}, "
        f"up to {fastest:,} an hour, most about {wording.size(figures[_USUAL])}"
    )
    numbers: dict[str, float] = {"tries": tries, "most_in_an_hour": fastest}
    if figures[SESSION_BYTES]:
        numbers[SESSION] = figures[SESSION_BYTES]
        text += (
            f"; then one of {wording.size(figures[SESSION_BYTES])} that lasted "
            f"{wording.span(figures[_SESSION_SECONDS])}, so a guess may have succeeded"
        )
    return Description(text, facts.peer, facts.port, numbers=numbers)


BEHAVIOUR = Behaviour("guessing", "Password guessing", KIND, describe, teachable=False, size=_TRIES)
