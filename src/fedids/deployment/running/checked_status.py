"""What `fedids federation status` shows: a party's own status, and checks of its ledger and detector."""

from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.deployment.joining.enrolment import federation_of
from fedids.deployment.running.participation import why_barred
from fedids.deployment.running.status import PartyStatus, read_status
from fedids.detection.health.condition import DetectorState
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME, STATE_FOLDER
from fedids.ledger.integrity import require_sound
from fedids.ledger.store import LEDGER_FILE


@dataclass(frozen=True)
class CheckedStatus:
    """A party's status after the checks. `facts` are further lines to show, each with its label."""

    status: PartyStatus
    facts: list[tuple[str, str]]
    is_well: bool


def check_status(folder: Path) -> CheckedStatus:
    """Check a party. It is well if it is connected, its files are sound, and no log is missing or silent."""
    status, state = read_status(folder), folder / STATE_FOLDER
    federation = federation_of(folder)
    facts = [("federation", federation or "none yet")]
    warnings, is_well = list(status.warnings), bool(status.connected)
    try:
        if (state / FILE_NAME).is_file():
            with Store(state) as store:
                detector = DetectorState.of(store)
            facts.append(("detector", "running" if detector.running else "not running"))
            facts += [("input", one.summary) for one in detector.inputs]
            warnings += detector.warnings
            is_well = is_well and not detector.is_blind
        elif state.is_dir():
            facts.append(("detector", "not running"))
        if (folder / LEDGER_FILE).exists():
            require_sound(folder / LEDGER_FILE, federation)
        if barred := why_barred(folder, status.name):
            warnings.append(barred)
    except FedidsError as error:
        warnings.append(str(error))
        is_well = False
    return CheckedStatus(
        status.model_copy(update={"warnings": tuple(dict.fromkeys(warnings))}), facts, is_well
    )
