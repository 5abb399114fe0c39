"""A whole federation in one process: the same roles, keys and ledger as across machines."""

from collections.abc import Iterator, Mapping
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
from fedids.federation.transports.inprocess import Conditions, InProcess, VirtualClock
from fedids.learning.learner import Learner
from fedids.learning.settings import Training
from fedids.ledger.charter import VERSION, Charter, Rules, Schedule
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
        """The federation's one training: begun, resumed, or read back if it has finished."""
        coordinator = self.coordinator
        if coordinator.chain.version < VERSION:
            raise FedidsError(
                f"{coordinator.ledger.store.path} was begun by an earlier fedids, whose rounds this one "
                "cannot continue. Run again in a new folder, with --from to go on from a model."
            )
        if coordinator.chain.training and not coordinator.under_way:
            coordinator.deliver()
            return coordinator.result()
        return coordinator.train(training, schedule or Schedule(), earlier, observer)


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
    rules = rules or Rules()
    rules.check_site_count(len(learners))
    keeper_names = [*KEEPERS, *(f"keeper-{number + 1}" for number in range(len(KEEPERS), keepers))][:keepers]
    names = [COORDINATOR, *keeper_names, *sorted(learners)]
    homes = {name: folder / "parties" / name for name in names}
    if taken := learners.keys() & {COORDINATOR, *keeper_names}:
        raise FedidsError(f"a site cannot be named {min(taken)}, which is another party's name")
    parties = {name: Identity.create(homes[name], name).public for name in names}
    founders = [parties[name] for name in sorted(learners)]
    charter = Charter.draw_up(
        parties[COORDINATOR], (parties[name] for name in keeper_names), founders, rules, seed
    )
    stored = charter_in(folder / LEDGER_FILE)
    if stored and stored.model_copy(update={"version": charter.version}) == charter:
        charter = stored  # its bytes name the federation, and an earlier release may have written them
    with ExitStack() as stack:
        # The parties already fill the cores, and idle BLAS threads would spin against them.
        stack.enter_context(threadpool_limits(1, "blas"))
        transport = InProcess({}, workers, on_fault=_raise)
        keeping: dict[str, Keeper] = {}
        clock = VirtualClock(transport, conditions or Conditions())
        coordinator = Coordinator(
            homes[COORDINATOR],
            charter,
            clock,
            ledger=folder / LEDGER_FILE,
            # One user is every keeper's operator here, and chose the settings.
            approvals=lambda wanted: tuple(approve(k.identity, charter, wanted) for k in keeping.values()),
            durable=durable,
        )
        stack.callback(coordinator.close)
        for name in keeper_names:
            keeping[name] = Keeper(homes[name], charter, keeper_extensions, durable=durable)
            stack.callback(keeping[name].close)
        stack.callback(transport.close)
        sites = {
            name: Site(homes[name], charter, learners[name], extensions=extensions, durable=durable)
            for name in learners
        }
        transport.parties |= {**keeping, **sites}
        coordinator.found(founders)
        yield Federation(charter, coordinator, keeping, sites, transport)


def _raise(name: str, fault: BaseException) -> None:
    """Here one user owns every party, so a party's fault is that user's to see."""
    raise fault
