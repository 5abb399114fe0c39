"""`fedids incidents history`."""

from fedids.cli.state import TIME, AsJson, Folder, Limit, print_json, print_table, state_of


def history(folder: Folder, limit: Limit = 50, as_json: AsJson = False) -> None:
    """Show who gave which verdict, comment or suppression, the latest first."""
    from fedids.detection.incidents.triage import Triage
    from fedids.detection.store import Store

    with Store(state_of(folder)) as store:
        changes = Triage(store).history(limit=limit)
    if as_json:
        print_json(changes)
    else:
        rows = [(f"{c.time:{TIME}}", c.author, c.subject, f"{c.words} {c.text}") for c in changes]
        print_table(("time (UTC)", "author", "subject", "change"), rows)
