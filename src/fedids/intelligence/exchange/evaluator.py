"""A keeper's side of an exchange. It evaluates its part of the day's PRF, within each site's quota."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import Field

from fedids.core.records import Name, Refused, require
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_if_present
from fedids.federation.keeper import Keeper, KeeperExtension
from fedids.federation.messages import KeeperRequest
from fedids.intelligence.exchange import oprf
from fedids.intelligence.exchange.messages import (
    CLOCK_SKEW,
    KEY_SECONDS,
    OVER_QUOTA,
    QUOTA,
    Blinded,
    Evaluate,
    Evaluated,
    Evaluation,
    day_of,
)
from fedids.secagg.signed import Signed

QUOTA_FILE = "sightings-quota.json"


class _KeyOfTheDay(Versioned):
    """The day's key, and the points that each site has had evaluated with it.

    They share one file, so losing the counts loses the key too, and gives no quota back.
    """

    day: int
    key: bytes
    spent: dict[Name, frozenset[bytes]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Evaluator:
    clock: Callable[[], float] = time.time

    @property
    def extensions(self) -> dict[type[KeeperRequest], KeeperExtension]:
        return {Evaluate: self._evaluate}

    def _evaluate(self, keeper: Keeper, request: Evaluate) -> Evaluated:
        now, stored = self.clock(), read_if_present(keeper.folder / QUOTA_FILE, _KeyOfTheDay)
        # The request's day is that on which the members' key was dealt, which may be yesterday.
        require(
            day_of(now - KEY_SECONDS - CLOCK_SKEW) <= request.day <= day_of(now + CLOCK_SKEW),
            "the day is not this one, or a clock is wrong",
        )
        mark = keeper.restoration.mark
        require(
            mark is None or request.day > day_of(mark.at + CLOCK_SKEW),
            "it was restored from a backup, and cannot know how much of that day's quotas is spent",
        )
        require(stored is None or stored.day <= request.day, "that day's key is gone")
        today = (
            stored
            if stored and stored.day == request.day
            else _KeyOfTheDay(day=request.day, key=oprf.new_key())
        )
        spent, public, given, refused = dict(today.spent), oprf.public_key(today.key), {}, {}
        for signed in request.asked:
            site = signed.sender
            try:
                signed.verify(keeper.ledger.chain.members.keys_of(site), keeper.charter.id)
                blinded = signed.read(Blinded)
                require(blinded.day == today.day and blinded.points, "it asks nothing of this day")
                total = spent.get(site, frozenset()).union(blinded.points)
                require(len(total) <= QUOTA, OVER_QUOTA)
                results, proof = oprf.evaluate(today.key, blinded.points)
            except Refused as error:
                refused[site] = str(error)[:500]
                continue
            evaluation = Evaluation(key=public, points=blinded.points, results=results, proof=proof)
            spent[site] = total
            given[site] = Signed.make(keeper.identity, keeper.charter.id, site, 0, evaluation)
        if today is not stored or spent != today.spent:
            content = _KeyOfTheDay(day=today.day, key=today.key, spent=spent).to_bytes()
            write_file(keeper.folder / QUOTA_FILE, content, private=True)
        return Evaluated(key=public, given=given, refused=refused)
