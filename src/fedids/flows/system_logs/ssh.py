"""Reads the messages in which OpenSSH's server reports a login.

A client chooses its user name, which may imitate any other part of a message. So each pattern matches a whole
message, and takes the address from the one place that sshd writes after the name.
"""

import polars as pl

from fedids.flows.system_logs.actions import FAULT, WORD, rows_of, with_ends

# A program's name may go on, as in sshd-session, Alpine's sshd.pam and old systems' sshd(pam_unix).
PROGRAMS = ["sshd"]

_USER, _CLIENT, _PORT = "(?P<user>.*)", f"(?P<client>{WORD})", "(?P<src_port>[0-9]{1,5})"
# The account of an accepted login exists, but what follows the port may be a certificate's own text.
_ACCEPTED = rf" for (?P<user>.+?) from {_CLIENT} port {_PORT}(?: ssh2(?:: .*)?)?"
_FAILED = rf" for (?:i[a-z]+ user )?{_USER} from {_CLIENT} port {_PORT}(?: ssh2)?"
# Each row has an outcome, and patterns for the start and the rest of its message. Refused keys are left out,
# since an agent offers every key that it has.
_MESSAGES = (
    ("failed", "Failed password", _FAILED),
    ("wrong answer", "Failed keyboard-interactive[a-z/]*", _FAILED),
    (
        "failed",
        "error: PAM: (?:Authentication (?:failure|error)|authentication error|User not known[a-z ]*?) for ",
        rf"(?:illegal user )?{_USER} from {_CLIENT}",
    ),
    ("refused", "(?:Invalid|Illegal) user ", rf"{_USER} from {_CLIENT}(?: port {_PORT})?"),
    (
        "refused",
        "(?:Connection (?:closed|reset) by|Disconnected from|Disconnecting) (?:authenticating|invalid) user ",
        rf"{_USER} {_CLIENT} port {_PORT}(?:: Too many authentication failures)? \[preauth\]",
    ),
    ("failed", "authentication failure; ", rf".*? rhost={_CLIENT}(?: +user={_USER})?"),
    ("accepted", "Accepted (?:password|keyboard-interactive[a-z/]*)", _ACCEPTED),
    ("by key", "Accepted (?:publickey|hostbased|gssapi[a-z-]*)", _ACCEPTED),
)
# A connection ends after a few tries, so a higher count is a damaged one.
_MOST_REPEATS = 100


def logins_in(messages: pl.DataFrame) -> list[pl.DataFrame]:
    """Return the logins among sshd's rows, which have a `message` and the columns of its syslog header."""
    message = pl.col("message")
    is_repeat = message.str.starts_with("message repeated ")
    if (repeats := messages.filter(is_repeat)).height:
        parts = message.str.extract_groups(r"^message repeated ([0-9]{1,9}) times: \[ ?(.*)\]$").struct
        copies = pl.int_ranges(parts[0].cast(pl.Int32).clip(1, _MOST_REPEATS))
        repeats = repeats.with_columns(message=parts[1], copy=copies).explode("copy").drop("copy")
        messages = pl.concat([messages.remove(is_repeat), repeats])
    found = []
    for outcome, start, rest in _MESSAGES:
        if (own := messages.filter(message.str.contains(f"^{start}"))).height:
            own = own.with_columns(message.str.extract_groups(f"^{start}{rest} *$")).unnest("message")
            # Some connections end with a reason that the client has worded, and those lines are no faults.
            own = own.remove(pl.col("client").is_null()) if "preauth" in rest else own
            fault = pl.when(pl.col("client").is_null()).then(pl.lit("login without its client"))
            own = own.with_columns(fault.alias(FAULT), service=pl.lit("ssh"), outcome=pl.lit(outcome))
            found.append(rows_of(with_ends(own)))
    return found
