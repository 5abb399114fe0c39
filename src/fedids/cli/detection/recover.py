"""The command `fedids recover`, which rebuilds a damaged state folder."""

from fedids.cli.state import Folder, state_of

_PARTS = {
    "incidents": "incidents and verdicts",
    "suppressions": "suppressions",
    "outbox": "unsent alerts",
    "marks": "checkpoints of what was read",
    "notes": "positions and settings",
}


def recover(folder: Folder) -> None:
    """Rebuild a detector's damaged state from what can still be read. The damaged file is kept."""
    from fedids.detection.store import recovery

    found = recovery.recover(state_of(folder))
    if found is None:
        print("Nothing is damaged, and nothing was changed.")
        return
    print(f"The state is usable again. The damaged file is in {found.backup}")
    for table, part in _PARTS.items():
        loss = ", and any others are lost" if table in found.incomplete else ""
        print(f"  {part}: {found.kept[table]:,} kept{loss}")
    if {*recovery.TRAFFIC} & {*found.incomplete}:
        print("The summaries of recent traffic are lost, so slow behaviours must build them up again.")
    if {"marks", "notes"} & set(found.incomplete):
        print("The next run may read logs again, and repeat alerts. Give it your --home again.")
