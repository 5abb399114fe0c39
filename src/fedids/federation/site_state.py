"""What a site keeps between messages: its place in the ledger, its last answer, its learner's memory."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, join, split
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_versioned
from fedids.federation.messages import kind_of
from fedids.federation.validation import Validation
from fedids.learning.learner import Judgement, Learner
from fedids.learning.learner_state import LearnerState
from fedids.learning.plan.planning import Plan, read_plan
from fedids.ledger.entries import Handover

STATE_FILE = "site.state"
_SPENT_MARK = "privacy.spent"
_PLAN_FILE = "plan.json"


class _Position(Versioned):
    size: int = 0
    """The longest ledger seen here has this many blocks, and this `root`."""
    root: bytes = b""
    question: str = ""
    """The stored answer belongs to this request."""
    unsettled: tuple[int, int] | None = None
    """The last update was for this training and round."""
    settled: tuple[int, int] | None = None
    """The last update that is known to have been summed was for this training and round."""
    validation: Validation = Validation()
    judged: str = ""
    """This is the hash of the last state that the site judged."""
    judgement: Judgement = Judgement()
    handovers: tuple[Handover, ...] = ()
    challenge: str | None = None
    delivered: int = 0
    joined: tuple[tuple[int, float], ...] = ()
    """The site joined these trainings in the last day, each at this Unix time."""


def _read(path: Path) -> tuple[_Position, bytes, bytes]:
    """Return the stored position, the last answer, and the learner's snapshot."""
    advice = "It holds the privacy spent: restore a backup."
    try:
        stored, answer, snapshot = split(path.read_bytes())
    except (Refused, ValueError):
        raise FedidsError(f"{path} is damaged. {advice}") from None
    return read_versioned(path, _Position, advice, stored), answer, snapshot


def privacy_spent(folder: Path) -> float | None:
    """Return the epsilon that the site in this folder has spent, or None if it never trained privately."""
    if not _has_state(folder):
        return None
    return LearnerState.from_bytes(_read(folder / STATE_FILE)[2]).spent


def recall(folder: Path, learner: Learner) -> None:
    """Give a learner the memory that its site last stored, if any."""
    if _has_state(folder):
        learner.restore(_read(folder / STATE_FILE)[2])


def last_plan(folder: Path) -> Plan | None:
    with suppress(FileNotFoundError, Refused):  # the coordinator sends it again
        return read_plan((folder / _PLAN_FILE).read_bytes())
    return None


def _has_state(folder: Path) -> bool:
    path = folder / STATE_FILE
    if (folder / _SPENT_MARK).exists() and not path.exists():
        raise FedidsError(f"{path} is missing. It holds the privacy spent: restore its latest backup.")
    return path.exists()


class SiteState:
    def __init__(self, folder: Path, learner: Learner, durable: bool) -> None:
        self._folder, self._learner, self._durable = folder, learner, durable
        self.plan = last_plan(folder)
        self.memory = self._recall()

    @property
    def answer(self) -> bytes:
        """The site's last answer. It is rarely wanted again, so it is read from the disk each time."""
        path = self._folder / STATE_FILE
        answer = _read(path)[1] if path.exists() else b""
        # Nobody would take an answer in an earlier version's protocol.
        return b"" if kind_of(answer) == "unreadable" else answer

    def keep_plan(self, content: bytes) -> Plan:
        write_file(self._folder / _PLAN_FILE, content, durable=False)
        self.plan = read_plan(content)
        return self.plan

    def once(self, question: str, work: Callable[[], bytes]) -> bytes:
        """Return the stored answer to `question`, or do the work and store its answer with the learner's
        state.
        """
        if self.memory.question == question:
            return self.answer
        try:
            answer = work()
            self.remember(question=question)
            self.store(answer)
        except BaseException:
            self.memory = self._recall()
            raise
        return answer

    def remember(self, **changes: object) -> None:
        """Change the position in memory. The next `store` writes it."""
        self.memory = self.memory.model_copy(update=changes)

    def store(self, answer: bytes | None = None) -> None:
        parts = [self.memory.to_bytes(), answer or self.answer, self._learner.snapshot()]
        durable = self._durable or self._learner.spent() is not None
        write_file(self._folder / STATE_FILE, join(parts), private=True, durable=durable)
        if self._learner.spent() is not None and not (self._folder / _SPENT_MARK).exists():
            write_file(self._folder / _SPENT_MARK, b"site.state holds how much. Keep both files.\n")

    def _recall(self) -> _Position:
        if not _has_state(self._folder):
            return _Position()
        memory, answer, snapshot = _read(self._folder / STATE_FILE)
        self._learner.restore(snapshot)
        return memory.model_copy(update={"question": ""}) if kind_of(answer) == "unreadable" else memory
