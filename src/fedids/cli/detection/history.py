"""`fedids incidents history`."""

from fedids.cli.state import TIME, AsJson, Folder, Limit, print_json, print_table, state_of


def history(folder: Folder, limit: Limit = 50, as_json: AsJson = False) -> None:
    """Show who judged, commented, suppressed, decided on an action or promoted a model, the latest first."""
    from fedids.deployment.folders import STATE_FOLDER
    from fedids.deployment.history import site_history

    state = state_of(folder).resolve()
    changes, _ = site_history(state, state.parent if state.name == STATE_FOLDER else None, limit)
    if as_json:
        print_json(changes)
    else:
        rows = [(f"{c.time:{TIME}}", c.author, c.subject, f"{c.words} {c.text}") for c in changes]
        print_table(("time (UTC)", "author", "subject", "change"), rows)
