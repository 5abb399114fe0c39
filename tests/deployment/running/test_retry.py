from types import SimpleNamespace

import pytest

from fedids.deployment.running import retry
from fedids.deployment.running.status import StatusWriter
from fedids.federation.keeper_client import Stalled
from fedids.federation.link import Wait

GRACE, JUDGING = 120, 900


class Waiter:
    """A `GracePeriod` on a clock that only its own sleeping moves. West is connected from `returns_at` on."""

    def __init__(self, status_writer):
        self.now, self.returns_at = 0.0, float("inf")
        self.grace = retry.GracePeriod(
            lambda: {"west"} if self.now >= self.returns_at else set(), status_writer, GRACE, JUDGING
        )

    def sleep(self, seconds):
        self.now += seconds

    def seconds_waited(self, *, essential=False, answers=True, step="Train"):
        began, attempts = self.now, 1
        while self.grace(Wait(step, ("west",), essential, attempts)):
            if answers and self.now >= self.returns_at:
                break
            attempts += 1
        self.grace.notice_returns()
        return self.now - began


@pytest.fixture
def waiter(tmp_path, monkeypatch):
    status_writer = StatusWriter(tmp_path, "coordinator", "coordinator")
    waiter = Waiter(status_writer)
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: waiter.now, sleep=waiter.sleep))
    yield waiter
    status_writer.close()


def test_each_restart_is_waited_out(waiter):
    for _ in range(3):
        waiter.returns_at = waiter.now + 100
        assert 100 <= waiter.seconds_waited() < 104


def test_a_site_that_stays_away_holds_up_only_one_round(waiter):
    assert GRACE <= waiter.seconds_waited() < GRACE + 4
    assert waiter.seconds_waited() == 0


def test_a_site_that_is_connected_but_fails_is_not_waited_for(waiter):
    waiter.returns_at = 0
    assert 0 < waiter.seconds_waited(answers=False) < 1


def test_a_judgement_that_the_model_needs_is_waited_for_longer_but_not_for_ever(waiter):
    assert JUDGING <= waiter.seconds_waited(essential=True, step="Account") < JUDGING + 4
    assert waiter.seconds_waited(step="Account") == 0


def test_a_round_that_needs_the_site_stalls_and_is_not_made_void(waiter):
    with pytest.raises(Stalled, match="no answer from west"):
        waiter.seconds_waited(essential=True)
