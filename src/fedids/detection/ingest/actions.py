"""Turning *actions*, which are the logins and web requests in system logs, into events.

What an event has no field for lies beside it, in a row of `DETAIL`.
"""

import numpy as np
import polars as pl

from fedids.detection.ingest import events, ports, requests
from fedids.detection.ingest.addresses import Home
from fedids.features.keys import text_keys
from fedids.flows.system_logs.actions import by_value

SERVICES = {"ssh": "SSH", "windows": "Windows", "kerberos": "Kerberos", "ntlm": "NTLM", "web": "web"}
SSH, WINDOWS, KERBEROS, NTLM, WEB = range(len(SERVICES))
_OUTCOMES = ("failed", "refused", "accepted", "by key", "machine", "wrong answer")
FAILED, REFUSED, ACCEPTED, BY_KEY, MACHINE, WRONG_ANSWER = range(1, 1 + len(_OUTCOMES))

DETAIL = np.dtype(
    [
        ("client", "i8"),  # the keys of machines' names, or zero
        ("server", "i8"),
        ("scope", "i8"),  # what a login is for: its service, and on the web its page
        ("user", "i8"),
        ("session", "i8"),
        ("page", "i8"),
        ("traits", "u2"),  # see `fedids.detection.ingest.requests`
        ("service", "u1"),
        ("outcome", "u1"),
        ("lacks_source", "?"),  # the log gives no address for that end
        ("lacks_target", "?"),
    ],
    align=True,
)
_UNNAMED = "an unnamed client"
_LONGEST_EXAMPLE = 100
# A log runs backwards if it has this many steps back in time for each step on.
_BACKWARDS = 4


def action_events(
    actions: pl.DataFrame, home: Home, sensor: str
) -> tuple[pl.DataFrame, np.ndarray, np.ndarray] | None:
    """Turn rows in the columns of `ACTIONS` into events. Return the rows kept, their events and details.

    The result is None if no row says anything. In the rows kept, a machine's name stands in for a missing
    address.
    """
    has_client = pl.col("src_ip").is_not_null() | pl.col("client").is_not_null()
    actions = actions.filter(has_client | (pl.col("outcome") == "failed"))
    if actions.is_empty():
        return None
    # Windows and search engines export the newest event first.
    steps = actions["start"].to_physical().diff()
    if (steps < 0).sum() > _BACKWARDS * ((steps > 0).sum() + 1):
        actions = actions.reverse()
    is_web, outcome, traits = pl.col("service") == "web", pl.col("outcome"), pl.col("traits")
    # Other servers' name for a client is only its address's reverse name, which its owner chooses.
    is_windows = ~pl.col("service").is_in(["ssh", "web"])
    actions = actions.with_columns(machine=pl.when(is_windows).then(short_names(actions["client"])))
    web = requests.judged(actions) if (actions["service"] == "web").any() else None
    actions = actions.with_columns(
        outcome=outcome if web is None else pl.when(is_web).then(web["outcome"]).otherwise(outcome),
        page=pl.lit(None, pl.String) if web is None else web["page"],
        traits=pl.lit(0, pl.UInt16) if web is None else web["traits"],
    )
    # A name that failed to log in may be a password that was typed too early, so it is never shown.
    account = pl.when(outcome == "accepted").then(pl.coalesce("user", "page"))
    is_injected = traits & requests.INJECTED > 0
    table = actions.select(
        "start",
        "src_port",
        "dst_port",
        src_ip=pl.coalesce("src_ip", "machine", "client", pl.lit(_UNNAMED)),
        dst_ip=pl.coalesce("dst_ip", short_names(actions["server"])),
        protocol=pl.lit(ports.TCP, pl.Int32),
        example=pl.when(is_injected)
        .then("url")
        .otherwise(pl.coalesce(account, "page"))
        .str.head(_LONGEST_EXAMPLE),
    )
    details = _details(actions, table["dst_ip"].fill_null(sensor))
    made = events.events_of(table.with_columns(pl.col("dst_ip").fill_null(sensor)), home, sensor)
    # A machine that is known only by its name is one of the site's own.
    is_home = (made["flags"] & events.FROM_HOME > 0) | (details["lacks_source"] & (details["client"] != 0))
    # Kerberos may run over UDP, in which an address can be forged.
    is_proven = ~details["lacks_source"] & (details["service"] != KERBEROS)
    made["kind"] = events.ACTION
    made["flags"] = events.PLACED | events.TO_HOME | events.FROM_HOME * is_home | events.COMPLETED * is_proven
    made["flags"] |= events.TIED * ~details["lacks_target"] | np.where(
        details["service"] == WEB, ports.WEB, 0
    )
    return table, made, details


def short_names(names: pl.Series) -> pl.Series:
    """Return each machine's name in lower case and without its domain, so that all logs agree on it."""
    return by_value(names, lambda some: some.str.to_lowercase().str.extract(r"^(.*?[a-z][^.]*)"))


def _details(actions: pl.DataFrame, servers: pl.Series) -> np.ndarray:
    is_injected = pl.col("traits") & requests.INJECTED > 0
    texts = actions.select(
        "user",
        client="machine",
        server=servers,
        scope=pl.when(pl.col("outcome").is_not_null()).then(
            pl.concat_str("service", "method", "page", ignore_nulls=True)
        ),
        session=pl.coalesce("session", pl.col("src_port").cast(pl.String)),
        page=pl.when(is_injected).then(pl.concat_str("url", "agent", ignore_nulls=True)).otherwise("page"),
    )
    numbers = actions.select(
        "traits",
        service=pl.col("service").cast(pl.Enum(list(SERVICES))).to_physical(),
        outcome=(pl.col("outcome").cast(pl.Enum(_OUTCOMES)).to_physical() + 1).fill_null(0),
        lacks_source=pl.col("src_ip").is_null(),
        lacks_target=pl.col("dst_ip").is_null(),
    )
    details = np.zeros(actions.height, DETAIL)
    for column in texts:
        details[column.name] = text_keys(column).view(np.int64) if column.count() else 0
    for column in numbers:
        details[column.name] = column.to_numpy()
    return details
