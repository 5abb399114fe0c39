"""Finding the parties, detector states and ledgers in a folder that is named to an upkeep command."""

from contextlib import suppress
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.deployment.folders import parties_in
from fedids.detection.store.schema import FILE_NAME, STATE_FOLDER
from fedids.ledger.store import LEDGER_FILE


def folders_in(folder: Path) -> list[Path]:
    """Return the parties' folders in `folder`, which may be one itself, or else its detector's
    state folder.
    """
    if not folder.is_dir():
        raise FedidsError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    with suppress(FedidsError):
        return parties_in(folder)
    found = [state for state in (folder, folder / STATE_FOLDER) if (state / FILE_NAME).exists()]
    if not found:
        raise FedidsError(
            f"{folder} holds no party and no detector. Name the folder of a site, keeper, coordinator or "
            "organisation, or the one given to detect as --state."
        )
    return found


def ledgers_in(path: Path) -> list[Path]:
    """Return `path` if it is a ledger, or else the ledgers in a party's, an organisation's or a
    run's folder.
    """
    if path.is_file():
        return [path]
    if not (found := sorted(path.rglob(LEDGER_FILE))):
        raise FedidsError(f"there is no ledger in {path}. Only a coordinator and the keepers hold one.")
    return found
