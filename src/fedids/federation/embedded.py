"""A whole federation in one process: the same roles, keys and ledger as across machines."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from fedids.core.errors import FedidsError
from fedids.core.records import Record
from fedids.federation.coordinator import Coordinator, Observer, Result
from fedids.federation.keeper import Keeper, KeeperExtension
from fedids.federation.messages import KeeperRequest
from fedids.federation.site import Extension, Site
from fedids.federation.transports import Endpoint
from fedids.federation.transports.inprocess import Conditions, InProcess, Threads, VirtualClock
from fedids.learning.learner import Learner
from fedids.learning.settings import Training
from fedids.ledger.charter import VERSION, Charter, Rules, Schedule
from fedids.ledger.contracts import investigations
from fedids.ledger.entries import approve
from fedids.ledger.store import LEDGER_FILE, charter_in
from fedids.models.model import Model
from fedids.secagg.identity import Identity

COORDINATOR = "coordinator"
KEEPERS = ("keeper-core", "keeper-edge", "keeper-cable")


@dataclass(frozen=True)
class Federation:
    charter: Charter
    coordinator: Coordinator
    keepers: dict[str, Keeper]
    sites: dict[str, Site]
    transport: InProcess

    def run(
        self,
        training: Training,
        schedule: Schedule | None = None,
        earlier: Model | None = None,
        observer: Observer | None = None,
    ) -> Result:
        """Begin the federation's training, resume it, or read it back if it has finished.

        If a site objects to the model and an investigation is possible, that follows and gives the result.
        """
        coordinator, schedule = self.coordinator, schedule or Schedule()
        if coordinator.chain.version < VERSION:
            raise FedidsError(
                f"{coordinator.ledger.store.path} was begun by an earlier fedids, whose rounds this one "
                "cannot continue. Run again in a new folder, with --from to go on from a model."
            )
        if coordinator.chain.training and not coordinator.under_way:
            coordinator.deliver()
        else:
            coordinator.train(training, schedule, earlier, observer)
        chain = coordinator.chain
        enough = len(chain.run.plan.sites) >= investigations.fewest_sites(chain.rules)
        if enough and not investigations.obstacle(chain, coordinator.ledger.note):
            return coordinator.train(training, schedule, None, observer, coordinator.investigation())
        return coordinator.result()


@contextmanager
def federate(
    learners: Mapping[str, Learner],
    folder: Path,
    rules: Rules | None = None,
    *,
    seed: int | None = None,
    keepers: int = len(KEEPERS),
    conditions: Conditions | None = None,
    workers: int | None = None,
    extensions: Mapping[type[Record], Extension] | None = None,
    keeper_extensions: Mapping[type[KeeperRequest], KeeperExtension] | None = None,
    durable: bool = False,
) -> Iterator[Federation]:
    """Found a federation in `folder`, or reopen the one that is there, restoring each learner's memory.

    The coordinator's ledger is folder/ledger.sqlite, and each party's own state is under folder/parties.
    Unless `durable`, only a privacy budget waits for the disk: a killed run resumes, but one that lost power
    may not.
    """

    def site(name: str, home: Path, charter: Charter) -> Site:
        return Site(home, charter, learners[name], extensions=extensions, durable=durable)

    with ExitStack() as stack, Threads(workers) as threads:
        hosting = Hosting(stack, threads, seed, keepers, keeper_extensions, durable)
        yield hosting.found(folder, learners, site, rules or Rules(), conditions or Conditions())


@dataclass(frozen=True)
class Hosting:
    """The threads and settings that the federations of one process share. Closing `stack` closes them."""

    stack: ExitStack
    threads: Threads
    seed: int | None
    keepers: int
    keeper_extensions: Mapping[type[KeeperRequest], KeeperExtension] | None = None
    durable: bool = False

    def found(
        self,
        folder: Path,
        members: Collection[str],
        site: Callable[[str, Path, Charter], Endpoint],
        rules: Rules,
        conditions: Conditions,
        parent: Charter | None = None,
    ) -> Federation:
        """Found or reopen one federation. `site` makes a member from its name, its folder and the charter."""
        rules.check_site_count(len(members))
        more = (f"keeper-{number + 1}" for number in range(len(KEEPERS), self.keepers))
        keeper_names = [*KEEPERS, *more][: self.keepers]
        if taken := {COORDINATOR, *keeper_names}.intersection(members):
            raise FedidsError(f"a site cannot be named {min(taken)}, which is another party's name")
        homes = {name: home_of(folder, name) for name in (COORDINATOR, *keeper_names, *sorted(members))}
        parties = {name: Identity.create(home, name).public for name, home in homes.items()}
        founders, keepers = ([parties[name] for name in names] for names in (sorted(members), keeper_names))
        charter = Charter.draw_up(parties[COORDINATOR], keepers, founders, rules, self.seed, parent=parent)
        stored = charter_in(folder / LEDGER_FILE)
        if stored and stored.model_copy(update={"version": charter.version}) == charter:
            charter = stored  # its bytes name the federation, and an earlier release may have written them
        if not parent:  # the parties already fill the cores, and idle BLAS threads would spin against them
            self.stack.enter_context(threadpool_limits(1, "blas"))
        transport = InProcess({}, on_fault=_raise, threads=self.threads)
        keeping: dict[str, Keeper] = {}
        coordinator = Coordinator(
            homes[COORDINATOR],
            charter,
            VirtualClock(transport, conditions),
            ledger=folder / LEDGER_FILE,
            # One user is every keeper's operator here, and chose the settings.
            approvals=lambda wanted: tuple(approve(k.identity, charter, wanted) for k in keeping.values()),
            durable=self.durable,
        )
        self.stack.callback(coordinator.close)
        for name in keeper_names:
            keeping[name] = Keeper(homes[name], charter, self.keeper_extensions, durable=self.durable)
            self.stack.callback(keeping[name].close)
        roles = {name: site(name, homes[name], charter) for name in members}
        transport.parties |= {**keeping, **roles}
        sites = {name: role for name, role in roles.items() if isinstance(role, Site)}
        coordinator.found(founders)
        return Federation(charter, coordinator, keeping, sites, transport)


def home_of(folder: Path, party: str) -> Path:
    return folder / "parties" / party


def _raise(name: str, fault: BaseException) -> None:
    """Raise a party's fault. One user owns every party in this process, and should see it."""
    raise fault
