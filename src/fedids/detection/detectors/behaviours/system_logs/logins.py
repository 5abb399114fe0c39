"""Failed logins: guessing at a few accounts, spraying over many, and a success that follows either."""

from fedids.core.compiled import inlined, subroutine
from fedids.core.text import counted
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.system_logs.reporting import (
    SECONDS,
    is_inside,
    mark_if_found,
    where,
)
from fedids.detection.ingest import actions
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, MINUTE
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import expire, find, key_of, mix, renewed
from fedids.detection.state.tables.windows import (
    BUCKETS,
    Windows,
    add,
    add_distinct,
    has_member,
    sum_of,
    total,
)

GUESSING = marks.kind(topics.FAILED_LOGINS, "brute-force")
SPRAYING = marks.kind(topics.SPRAYING, "brute-force")
SUCCESS = marks.kind(topics.GUESSED_LOGIN, "brute-force", marks.ONE_PEER)
# The figures are the failures, their accounts, the service, and for a success its own account's failures.
_FAILURES, _ACCOUNTS, _SERVICE, _OWN_FAILURES = range(4)
_BURST = 10 * MINUTE
_FAILING = (actions.FAILED, actions.REFUSED, actions.WRONG_ANSWER)


@inlined
def observe(windows: Windows, event: Record, detail: Record) -> None:
    subject = mix(event.source, detail.scope)
    if detail.outcome in (actions.ACCEPTED, actions.BY_KEY):
        _succeed(windows, event, detail, subject)
    elif detail.outcome in _FAILING and _is_a_new_try(windows, event, detail):
        _fail(windows, event, detail, subject)


@inlined
def _is_a_new_try(windows: Windows, event: Record, detail: Record) -> bool:
    """Tell whether a failure is a new one, and not a second log line about the last.

    sshd logs a refused connection as it begins and as it ends, besides each wrong password. It may log a
    wrong answer to a prompt just after PAM has logged the same failure.
    """
    if detail.service != actions.SSH or detail.session == 0:
        return True
    key = key_of(
        event, topics.SESSIONS, mix(mix(event.source, detail.server), mix(detail.session, detail.user))
    )
    session = renewed(windows.members, key, event, 5 * MINUTE)
    before = session.bucket
    if before and detail.outcome == actions.REFUSED:
        return False
    session.bucket = detail.outcome
    is_told_again = before == actions.FAILED and detail.outcome == actions.WRONG_ANSWER
    return not (before == actions.REFUSED or is_told_again)


@inlined
def _users_key(event: Record, detail: Record) -> int:
    """Return the key of the accounts that the source has logged in to. Windows' services share accounts."""
    is_windows = detail.service != actions.SSH and detail.service != actions.WEB
    return key_of(event, topics.KNOWN_ACCOUNTS, mix(event.source, 0 if is_windows else detail.scope))


@inlined
def _mostly_fails(windows: Windows, event: Record, detail: Record, accounts: float) -> bool:
    """Tell whether most accounts from this source fail. At a gateway or terminal server, most get in."""
    users = total(windows, _users_key(event, detail), event, limits.USERS_WINDOW)
    return bool(accounts >= windows.thresholds.failed_share * (accounts + users))


@subroutine
def _fail(windows: Windows, event: Record, detail: Record, subject: int) -> None:
    """Count a failed login, and mark it as guessing or as spraying if its source has had enough."""
    thresholds = windows.thresholds
    guessing = add(windows, key_of(event, topics.FAILED_LOGINS, subject), event, DAY, 1.0)
    spraying = add_distinct(windows, key_of(event, topics.SPRAYING, subject), detail.user, event, DAY)
    own = add(windows, key_of(event, topics.ACCOUNT_FAILURES, mix(subject, detail.user)), event, DAY, 1.0)
    failures, accounts = sum_of(guessing.values), sum_of(spraying.values)
    for summary in (guessing, spraying):
        summary.figures[_FAILURES], summary.figures[_ACCOUNTS] = failures, accounts
        summary.figures[_SERVICE] = detail.service
    # A device that keeps trying its owner's old password has logged in before, or is slow.
    is_new_account = not has_member(windows, _users_key(event, detail), detail.user, event)
    burst = sum_of(
        add(windows, key_of(event, topics.LOGIN_BURSTS, subject), event, _BURST, 1.0 * is_new_account).values
    )
    mostly_fails, inside = _mostly_fails(windows, event, detail, accounts), is_inside(event)
    is_spread = failures <= thresholds.sprayed_tries * accounts
    sprayed = guessed = 0.0
    if mostly_fails and is_spread and accounts >= thresholds.sprayed_accounts:
        sprayed = 1.0 + (accounts >= thresholds.many_accounts) if inside else limits.LEAST_STRENGTH
    elif (failures if mostly_fails else sum_of(own.values)) >= thresholds.failed_logins:
        is_fast = inside and burst >= thresholds.failed_logins
        guessed = 1.0 + (failures >= thresholds.many_failed_logins) if is_fast else limits.LEAST_STRENGTH
    # The failures belong to one finding at a time, and pass to the other only if that is stronger.
    sprayed, guessed = max(sprayed, _found(spraying, event)), max(guessed, _found(guessing, event))
    if not (sprayed or guessed):
        mark_if_found(windows, SPRAYING, spraying, event, detail, 0.0)
        mark_if_found(windows, GUESSING, guessing, event, detail, 0.0)
    elif sprayed > guessed or (sprayed == guessed and not _found(guessing, event)):
        mark_if_found(windows, SPRAYING, spraying, event, detail, sprayed)
        guessing.flows[:] = 0
    else:
        mark_if_found(windows, GUESSING, guessing, event, detail, guessed)
        spraying.flows[:] = 0


@inlined
def _found(summary: Record, event: Record) -> float:
    """Return the strength of the summary's finding, or zero if it has none now."""
    return float(summary.strength * (summary.until >= event.end))


@subroutine
def _succeed(windows: Windows, event: Record, detail: Record, subject: int) -> None:
    users = _users_key(event, detail)
    if find(windows.summaries, key_of(event, topics.FAILED_LOGINS, subject), event.end).expires != 0:
        is_first = detail.outcome == actions.ACCEPTED and not has_member(windows, users, detail.user, event)
        if is_first and _report_if_guessed(windows, event, detail, subject):
            # It is reported once, and does not make its source one that people share.
            renewed(windows.members, mix(users, detail.user), event, limits.USERS_WINDOW)
            return
        _forget_failures(windows, event, detail, subject)
    if not _was_guessed(windows, users, event, detail):
        add_distinct(windows, users, detail.user, event, limits.USERS_WINDOW)


@inlined
def _was_guessed(windows: Windows, users: int, event: Record, detail: Record) -> bool:
    member = find(windows.members, mix(users, detail.user), event.end)
    return bool(member.expires != 0 and member.bucket == 0)


@inlined
def _report_if_guessed(windows: Windows, event: Record, detail: Record, subject: int) -> bool:
    """Mark a successful login that follows enough failures, and return whether it was marked."""
    thresholds = windows.thresholds
    guessing = find(windows.summaries, key_of(event, topics.FAILED_LOGINS, subject), event.end)
    spraying = find(windows.summaries, key_of(event, topics.SPRAYING, subject), event.end)
    own_key = key_of(event, topics.ACCOUNT_FAILURES, mix(subject, detail.user))
    own = total(windows, own_key, event, DAY)
    found = max(_found(guessing, event), _found(spraying, event))
    is_attacking = found >= (1 if is_inside(event) else limits.LEAST_STRENGTH)
    accounts = total(windows, spraying.key, event, DAY)
    if own < thresholds.failed_logins and not (
        is_attacking and _mostly_fails(windows, event, detail, accounts)
    ):
        return False
    # A form's answer only hints at a success, and a slow failure inside is most often an old password.
    strength = 2.0 if is_attacking and detail.user else 1.0
    key = key_of(event, topics.GUESSED_LOGIN, mix(subject, detail.user))
    made = marks.mark(windows, SUCCESS, key, event, strength, guessing.figures)
    made.figures[_OWN_FAILURES], made.grouping = own, marks.OWN
    return True


@inlined
def _forget_failures(windows: Windows, event: Record, detail: Record, subject: int) -> None:
    """Take back the failures of an account that has logged in, since they were typing mistakes."""
    key = key_of(event, topics.ACCOUNT_FAILURES, mix(subject, detail.user))
    if find(windows.summaries, key, event.end).expires == 0:
        return
    own = add(windows, key, event, DAY, 0.0)
    guessing = add(windows, key_of(event, topics.FAILED_LOGINS, subject), event, DAY, 0.0)
    spraying = add(windows, key_of(event, topics.SPRAYING, subject), event, DAY, 0.0)
    for place in range(BUCKETS):
        for counts in (guessing.values, guessing.flows, spraying.flows):
            counts[place] = max(counts[place] - own.values[place], 0)
    member = find(windows.members, mix(spraying.key, detail.user), event.end)
    if member.expires != 0 and member.bucket > spraying.bucket - BUCKETS:
        spraying.values[member.bucket % BUCKETS] = max(spraying.values[member.bucket % BUCKETS] - 1, 0)
        expire(windows.members, member.key, event)
    expire(windows.summaries, key, event)


def _failures(facts: Facts) -> tuple[str, dict[str, float]]:
    failures, accounts, service = map(round, facts.figures[:3])
    logins = counted(failures, f"failed {list(actions.SERVICES.values())[service]} login")
    text = f"{logins} to {counted(accounts, 'account')} in {wording.span(facts.figures[SECONDS])}"
    return text, {"failures": failures, "accounts": accounts}


def _describe_failures(facts: Facts) -> Description:
    text, numbers = _failures(facts)
    return Description(f"{text}{where(facts)}", facts.dst_ip or None, facts.port, numbers=numbers)


def _describe_success(facts: Facts) -> Description:
    text, numbers = _failures(facts)
    at, own = f" at {facts.dst_ip}" if facts.dst_ip else "", round(facts.figures[_OWN_FAILURES])
    text = f"logged in to '{facts.example}'{at} after {text}, {own:,} of them to that one"
    return Description(text, facts.dst_ip or None, facts.port, numbers=numbers, about=f"as '{facts.example}'")


BEHAVIOURS = (
    Behaviour("failed-logins", "Password guessing", GUESSING, _describe_failures, size=0),
    Behaviour("spraying", "Password spraying", SPRAYING, _describe_failures, size=0),
    Behaviour("guessed-login", "Login after failures", SUCCESS, _describe_success, size=0),
)
