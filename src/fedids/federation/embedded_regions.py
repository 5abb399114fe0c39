"""Running a parent federation and its regions on one machine."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fedids.federation.embedded import KEEPERS, Federation, Hosting, home_of
from fedids.federation.region import RegionSite
from fedids.federation.site import Site
from fedids.federation.transports import Endpoint
from fedids.federation.transports.inprocess import Conditions, Threads
from fedids.learning.learner import Learner
from fedids.ledger.chain import Snapshot
from fedids.ledger.charter import Charter, Rules, Schedule
from fedids.ledger.tiers import REGIONS

_REGIONS_AT_ONCE = 2  # one's sites train while the other's keepers agree a block


@dataclass(frozen=True)
class Running:
    """A parent, and those of its `regions` that are in this process.

    `snapshots` gives each region's latest plan and state.
    """

    parent: Federation
    regions: Mapping[str, Federation]
    snapshots: Callable[[], dict[str, Snapshot]]


@dataclass(frozen=True)
class Tiers:
    """The settings of a run in two tiers. The parent is in `folder`, and each region in folder/regions/NAME.

    `rules` hold at both tiers, except for `smallest_cohort`, which counts sites. `schedule` is the regions'.
    """

    folder: Path
    rules: Rules = field(default_factory=Rules)
    schedule: Schedule = field(default_factory=Schedule)
    seed: int | None = None
    keepers: int = len(KEEPERS)
    conditions: Conditions = field(default_factory=Conditions)

    @contextmanager
    def in_threads(
        self, regions: Mapping[str, Mapping[str, Learner]], workers: int | None = None
    ) -> Iterator[Running]:
        federations: dict[str, Federation] = {}
        # A region waits for its sites, so the two tiers cannot share threads.
        with ExitStack() as stack, Threads(workers) as lower, Threads(_REGIONS_AT_ONCE) as upper:

            def region(name: str, parent: Charter) -> Site:
                def site(site: str, home: Path, charter: Charter) -> Site:
                    return Site(home, charter, regions[name][site], durable=False)

                member, federations[name] = self.found_region(stack, lower, name, regions[name], site, parent)
                return member

            parent = self.found_parent(stack, upper, regions, region)
            yield Running(parent, federations, lambda: snapshots_of(federations))

    def found_parent(
        self,
        stack: ExitStack,
        threads: Threads,
        regions: Collection[str],
        region: Callable[[str, Charter], Endpoint],
    ) -> Federation:
        return Hosting(stack, threads, self.seed, self.keepers).found(
            self.folder,
            regions,
            lambda name, _, charter: region(name, charter),
            parent_rules(self.rules),
            Conditions(cut_off=self.conditions.cut_off),
        )

    def found_region(
        self,
        stack: ExitStack,
        threads: Threads,
        name: str,
        sites: Collection[str],
        site: Callable[[str, Path, Charter], Endpoint],
        parent: Charter,
    ) -> tuple[RegionSite, Federation]:
        federation = Hosting(stack, threads, self.seed, self.keepers).found(
            self.folder / REGIONS / name, sites, site, self.rules, self.conditions, parent
        )
        home, coordinator = home_of(self.folder, name), federation.coordinator
        member = RegionSite(home, coordinator, self.schedule, on_model=coordinator.deliver, durable=False)
        return member, federation


def parent_rules(rules: Rules) -> Rules:
    return rules.model_copy(update={"regions": True, "smallest_cohort": None})


def snapshots_of(regions: Mapping[str, Federation]) -> dict[str, Snapshot]:
    return {name: run.snapshot for name, one in regions.items() if (run := one.coordinator.chain.latest)}
