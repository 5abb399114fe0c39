"""How long a deployed coordinator waits for a party that does not answer."""

import time
from collections.abc import Callable

from fedids.deployment.running.status import StatusWriter
from fedids.federation.keeper_client import Stalled
from fedids.federation.link import Wait

_LONGEST_PAUSE = 3.0
_TRIES_WHEN_CONNECTED = 2


class GracePeriod:
    """A retry policy that waits out a party's restart, but does not wait in every round for one that stays
    away.

    Rounds can be far shorter than a restart, so without it a site would miss much of a training.
    """

    def __init__(
        self, connected: Callable[[], set[str]], status_writer: StatusWriter, seconds: float, judging: float
    ) -> None:
        """`judging` is how many seconds to wait for judgements without which a training's model is lost."""
        self._judging_seconds = max(seconds, judging)
        self._connected, self._status_writer, self._seconds = connected, status_writer, seconds
        self._gone_since: dict[str, float] = {}
        self._began, self._tries = 0.0, 0

    def __call__(self, wait: Wait) -> bool:
        now, connected = time.monotonic(), self.notice_returns()
        if wait.attempts <= 1:
            self._began, self._tries = now, 0
        if wait.step == "Announce":
            return False  # the model is offered again when the site is back
        since = [self._gone_since.setdefault(name, now) for name in wait.missing if name not in connected]
        expected = any(now - at < self._seconds for at in since)
        self._tries = 0 if expected else self._tries + 1
        worth_a_try = len(since) < len(wait.missing) and self._tries <= _TRIES_WHEN_CONNECTED
        longest = self._judging_seconds if wait.essential and wait.step == "Account" else self._seconds
        if (wait.essential or expected or worth_a_try) and now - self._began < longest:
            self._status_writer.report(activity=f"waiting for {', '.join(wait.missing)}")
            time.sleep(min(0.25 * wait.attempts, _LONGEST_PAUSE))
            return True
        if wait.essential and wait.step == "Train":
            # Giving up would make the round void, and a few void rounds would end the training.
            raise Stalled(
                f"the round needs more sites, and has no answer from {', '.join(wait.missing)}. "
                "It waits: see `fedids federation status` at those sites."
            )
        return False

    def notice_returns(self) -> set[str]:
        connected = self._connected()
        self._gone_since = {name: at for name, at in self._gone_since.items() if name not in connected}
        return connected
