"""How long a deployed coordinator waits for a party that does not answer."""

import time
from collections.abc import Callable

from fedids.deployment.status import Reporter
from fedids.federation.council import Stalled
from fedids.federation.link import Wait

_LONGEST_PAUSE = 3.0


class Grace:
    """Waits out a restart, but does not wait again in every round for a party that stays away."""

    def __init__(self, connected: Callable[[], set[str]], reporter: Reporter, seconds: float) -> None:
        self._connected, self._reporter, self._seconds = connected, reporter, seconds
        self._gone_since: dict[str, float] = {}
        self._began = 0.0

    def __call__(self, wait: Wait) -> bool:
        now, connected = time.monotonic(), self.notice_returns()
        if wait.attempts <= 1:
            self._began = now
        if wait.step == "Announce":
            return False  # the model is offered again when the site is back
        since = [self._gone_since.setdefault(name, now) for name in wait.missing if name not in connected]
        if len(since) == len(wait.missing) and not wait.essential and now - max(since) > self._seconds:
            return False
        if now - self._began < self._seconds:
            self._reporter.report(activity=f"waiting for {', '.join(wait.missing)}")
            time.sleep(min(0.25 * wait.attempts, _LONGEST_PAUSE))
            return True
        if wait.essential and wait.step == "Train":
            # Giving up would make the round void, and a few void rounds would end the training.
            raise Stalled(
                f"the round needs more sites, and {', '.join(wait.missing)} do not answer. It waits."
            )
        return False

    def notice_returns(self) -> set[str]:
        connected = self._connected()
        self._gone_since = {name: at for name, at in self._gone_since.items() if name not in connected}
        return connected
