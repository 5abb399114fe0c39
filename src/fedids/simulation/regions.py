"""Simulates regions: deals the sites into them, and merges both tiers' records into those of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.federation.coordinator import Result
from fedids.federation.embedded_regions import parent_rules
from fedids.federation.history import RoundRecord, read_rounds
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.ledger.chain import Snapshot
from fedids.ledger.charter import Schedule
from fedids.ledger.contracts.regions import check_algorithm
from fedids.ledger.store import LEDGER_FILE
from fedids.ledger.tiers import REGIONS
from fedids.simulation.config import Config
from fedids.simulation.scenario import Scenario
from fedids.simulation.trained import ClosedTraining

Place = tuple[int, int]  # A place is a training's number and a round of it.


def deal_regions(config: Config, scenario: Scenario) -> dict[str, list[str]]:
    """Return each region's sites, as neighbours in the order given and as evenly as can be.

    It is empty without regions.
    """
    sites, count = list(scenario.sites), config.simulation.regions or 0
    return {
        f"region-{n + 1:0{len(str(count))}}": sites[n * len(sites) // count : (n + 1) * len(sites) // count]
        for n in range(count)
    }


def schedules(given: Schedule) -> tuple[Schedule, Schedule]:
    """Return the parent's schedule and the regions'. Sampling and deadlines apply only to sites."""
    of_parent = Schedule(weights=given.weights, tolerance=given.tolerance)
    return of_parent, given.model_copy(update={"tolerance": None})


def check_regions(config: Config, regions: Mapping[str, Sequence[str]], plan: Plan) -> None:
    """Refuse regions that could not train. `plan` is the plan of all the sites together."""
    schedules(config.schedule)[1].check_in_region()
    check_algorithm(plan)
    parent_rules(config.rules).check_site_count(len(regions))
    for name, sites in regions.items():
        try:
            config.rules.check_site_count(sum(site in plan.rows for site in sites))
        except FedidsError as error:
            raise FedidsError(f"{name} is too small, so ask for fewer --regions. In each, {error}") from None


def closed_training_of(
    result: Result, folder: Path, regions: Mapping[str, Sequence[str]], snapshots: Mapping[str, Snapshot]
) -> ClosedTraining:
    """Return the training as if it had been one federation's. `snapshots` has what each region ended with."""
    held: dict[str, tuple[Plan, State]] = {}
    rows, sensor_of = dict[str, int](), dict[str, int]()
    for name, sites in regions.items():
        last = snapshots.get(name) or Snapshot(result.plan, result.state)
        held |= dict.fromkeys(sites, (last.plan, last.state))
        if last.plan.parent:  # Otherwise the region missed the training.
            rows |= last.plan.rows
            sensor_of |= last.plan.sensor_of
    whole = result.plan.model_copy(
        update={"rows": rows, "sensor_of": sensor_of, "regions": {}, "parent": result.plan.content.decode()}
    )
    within = {
        name: {_place(record): record for record in read_rounds(folder / REGIONS / name / LEDGER_FILE)}
        for name in regions
    }
    rounds, clock = [], 0.0
    for record in result.rounds:
        clock += max(_waited(records, _place(record)) for records in within.values())
        rounds.append(_with_sites(record, within).model_copy(update={"clock": clock}))
    return ClosedTraining(replace(result, rounds=rounds), whole, held)


def _place(record: RoundRecord) -> Place:
    return record.training, record.round


def _waited(records: Mapping[Place, RoundRecord], number: Place) -> float:
    earlier = (record for place, record in records.items() if (number[0], 0) <= place < number)
    before = max((record.clock for record in earlier), default=0.0)
    return records[number].clock - before if number in records else 0.0


def _with_sites(record: RoundRecord, within: Mapping[str, Mapping[Place, RoundRecord]]) -> RoundRecord:
    """Return the parent's round, with the sites whose updates it took, and both tiers' verdicts
    and traffic.
    """
    below = [records[_place(record)] for records in within.values() if _place(record) in records]
    # After a void round the parent is sent a region's last sum again.
    sums = (
        next(
            one
            for one in reversed([*within[name].values()])
            if _place(one) <= _place(record) and not one.void
        )
        for name in record.accepted
    )
    changes: dict[str, object] = {"accepted": tuple(site for one in sums for site in one.accepted)}
    for part in ("excluded", "refused", "trust"):
        changes[part] = {name: said for one in (record, *below) for name, said in getattr(one, part).items()}
    for part in ("bytes_up", "bytes_down"):
        changes[part] = sum(getattr(one, part) for one in (record, *below))
    return record.model_copy(update=changes)
