"""Runs a large simulation's regions in several processes, since one interpreter cannot keep two cores busy.

Each process runs this module. It is sent its sites' rows as Arrow tables, and then the parent's messages.
"""

import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

import polars as pl
from pydantic import TypeAdapter

from fedids.core.errors import FedidsError
from fedids.core.machine import cores
from fedids.core.records import Record, join, split
from fedids.federation.embedded import Federation, home_of
from fedids.federation.embedded_regions import Running, Tiers, snapshots_of
from fedids.federation.site import Site
from fedids.federation.site_state import recall
from fedids.federation.transports import Endpoint
from fedids.federation.transports.inprocess import Threads
from fedids.learning.learner import Learner
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.devices import on_accelerator
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import read_plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.state import State
from fedids.ledger.chain import Snapshot
from fedids.ledger.charter import Charter
from fedids.ledger.tiers import REGIONS
from fedids.simulation.config import Config

_MANY_SITES = 1000
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
# Without these, glibc hands each site's buffers back to the kernel, and the next site faults them in again.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
_TIERS = TypeAdapter(Tiers)
_BLANK = LearnerState().to_bytes()


class _SiteDescription(Record):
    name: str
    seed: int
    adversarial: bool


def process_count(config: Config, sites: int) -> int:
    worth_it = sites >= _MANY_SITES and not config.attack.name and not on_accelerator()
    return min(config.simulation.processes or (cores() if worth_it else 1), config.simulation.regions or 1)


@contextmanager
def in_processes(tiers: Tiers, regions: Mapping[str, Mapping[str, Learner]], count: int) -> Iterator[Running]:
    """Run the regions in `count` processes. The learners must be plain `LocalLearner`s.

    The result's `snapshots` also gives the learners back the weights that stayed at their sites.
    """
    with ExitStack() as stack, Threads(len(regions)) as threads, ExitStack() as running:
        processes = [running.enter_context(closing(_Process(tiers))) for _ in range(count)]
        process_of = {name: processes[number % count] for number, name in enumerate(regions)}
        members: dict[str, _RemoteRegion] = {}

        def snapshots() -> dict[str, Snapshot]:
            found = {}
            for name, member in members.items():
                if parts := member.ask(b"snapshot"):
                    found[name] = Snapshot(read_plan(parts[0]), State.from_bytes(parts[1]))
                    if not found[name].plan.shared.all():
                        for site, learner in regions[name].items():
                            recall(home_of(tiers.folder / REGIONS / name, site), learner)
            return found

        def region(name: str, parent: Charter) -> Endpoint:
            members[name] = _RemoteRegion(process_of[name], name, regions[name], parent)
            return members[name]

        yield Running(tiers.found_parent(stack, threads, regions, region), {}, snapshots)


class _Process:
    def __init__(self, tiers: Tiers) -> None:
        self._lock, (self._connection, theirs) = threading.Lock(), Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | _KEEP_MEMORY | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._connection.send_bytes(_TIERS.dump_json(tiers))

    def ask(self, verb: bytes, region: str, *parts: bytes) -> list[bytes]:
        try:
            with self._lock:
                self._connection.send_bytes(join([verb, region.encode(), *parts]))
                problem, *answer = split(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise FedidsError(
                f"the process of {region} has ended. If memory ran out, free some and add --resume."
            ) from None
        if problem:
            raise FedidsError(problem.decode())
        return answer

    def close(self) -> None:
        """Kill the process. A party is safe to stop at any point."""
        self._process.kill()
        self._process.communicate()
        with self._lock:
            self._connection.close()


class _RemoteRegion:
    """Stands for a region in another process.

    It is founded when first asked, so that processes do that in parallel.
    """

    def __init__(self, process: _Process, name: str, sites: Mapping[str, Learner], parent: Charter) -> None:
        self._process, self._name, self._unsent, self._parent = process, name, sites, parent

    def handle(self, message: bytes) -> bytes:
        return self.ask(b"handle", message)[0]

    def ask(self, verb: bytes, *parts: bytes) -> list[bytes]:
        if self._unsent:
            self._process.ask(
                b"found", self._name, self._parent.to_bytes(), *map(_packed, self._unsent.values())
            )
            self._unsent = {}
        return self._process.ask(verb, self._name, *parts)


def _packed(learner: Learner) -> bytes:
    assert type(learner) is LocalLearner
    facts = _SiteDescription(
        name=learner.data.name, seed=learner.data.seed[0], adversarial=learner.adversarial
    )
    return join([facts.to_bytes(), learner.data.table.write_ipc(None, compression="lz4").getvalue()])


def _unpacked(content: bytes) -> LocalLearner:
    described, table = split(content)
    facts = _SiteDescription.from_bytes(described)
    return LocalLearner(
        SiteData(facts.name, pl.read_ipc(io.BytesIO(table)), facts.seed), adversarial=facts.adversarial
    )


class _DiskBackedSite:
    """Keeps a site's learner state, which is several times the model's size, only on disk
    between messages.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        site.learner.restore(_BLANK)

    def handle(self, message: bytes) -> bytes:
        recall(self._site.folder, self._site.learner)
        try:
            return self._site.handle(message)
        finally:
            self._site.learner.restore(_BLANK)


class _RegionHost:
    def __init__(self, tiers: bytes) -> None:
        self._tiers, self._stack = tiers, ExitStack()
        self._members: dict[str, Endpoint] = {}
        self._federations: dict[str, Federation] = {}

    def answer(self, verb: bytes, name: str, parts: list[bytes]) -> list[bytes]:
        if verb == b"handle":
            return [self._members[name].handle(parts[0])]
        if verb == b"snapshot":
            last = snapshots_of(self._federations).get(name)
            return [last.plan.to_bytes(), last.content] if last else []
        learners = {learner.data.name: learner for learner in map(_unpacked, parts[1:])}
        self._members[name], self._federations[name] = _TIERS.validate_json(self._tiers).found_region(
            self._stack,
            Threads(0),
            name,
            learners,
            lambda site, home, charter: _DiskBackedSite(Site(home, charter, learners[site], durable=False)),
            Charter.from_bytes(parts[0]),
        )
        return []


def _serve(connection: Connection) -> None:
    def end_with_the_run() -> None:
        os.read(0, 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_run, daemon=True).start()
    host = _RegionHost(connection.recv_bytes())
    with suppress(EOFError, ConnectionError):
        while True:
            verb, name, *parts = split(connection.recv_bytes())
            try:
                answer = [b"", *host.answer(verb, name.decode(), parts)]
            except (FedidsError, OSError) as error:
                answer = [str(error).encode()]
            connection.send_bytes(join(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
