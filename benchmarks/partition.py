"""A federation across network namespaces, with packet loss and partitions. Needs root, ip and nft.

Each party has a namespace of its own, joined by a veth pair to a bridge in the coordinator's. Nothing is
added to the machine's own namespace.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedids.deployment.folders import COORDINATOR, role_of
from fedids.deployment.models.store import ModelStore
from fedids.federation.history import read_rounds
from fedids.ledger import audit
from fedids.simulation.synthetic.traffic import write_labelled_logs
from harness.cluster import FEDIDS, KEEPERS, Cluster, set_up

SITES = ("north", "east", "south", "west")
PARTIES = (*KEEPERS, *SITES)
HUB = "192.0.2.1"
HOSTS = {party: f"192.0.2.{number}" for number, party in enumerate(PARTIES, 2)}


def space(party: str) -> str:
    return f"fedids-{os.getpid()}-{party}"


def inside(party: str, command: str) -> None:
    subprocess.run(["ip", "netns", "exec", space(party), *command.split()], check=True)


def impair(party: str, loss: int) -> None:
    """Drop this percentage of the packets to and from a party, on arrival, so that no sender is told."""
    chance = "" if loss == 100 else f"numgen random mod 100 < {loss}"
    for owner, source in ((party, HUB), (COORDINATOR, HOSTS[party])):
        chain = f"ip impairment {party}"
        inside(
            owner, f"nft add table ip impairment; add chain {chain} {{ type filter hook input priority 0; }}"
        )
        inside(owner, f"nft flush chain {chain}; add rule {chain} ip saddr {source} {chance} drop")


@contextmanager
def network(loss: int) -> Iterator[None]:
    with ExitStack() as stack:
        for party in (COORDINATOR, *PARTIES):
            subprocess.run(["ip", "netns", "add", space(party)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", space(party)], check=True)
        inside(COORDINATOR, "ip link add hub up gso_max_segs 1 type bridge")
        inside(COORDINATOR, f"ip address add {HUB}/24 dev hub")
        for party in PARTIES:
            inside(COORDINATOR, f"ip link add to-{party} type veth peer name uplink netns {space(party)}")
            inside(COORDINATOR, f"ip link set to-{party} master hub up")
            inside(party, f"ip address add {HOSTS[party]}/24 dev uplink")
            inside(
                party, "ip link set uplink up gso_max_segs 1"
            )  # so that single packets are lost, not bursts
            impair(party, loss)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", type=int, default=5, help="percent, each way")
    parser.add_argument("--cut", type=float, default=75, help="seconds that each partition lasts")
    parser.add_argument("--rounds", type=int, default=24)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, network(arguments.loss), Cluster(Path(name)) as cluster:
        folder, began = Path(name), time.monotonic()
        logs = {
            site: log for site, log in write_labelled_logs(folder / "traffic", 1000).items() if site in SITES
        }
        settings = {
            "training": {"rounds": arguments.rounds, "personalisation": "off"},
            "timing": {"grace_seconds": 10, "check_seconds": 2},
        }
        set_up(folder, logs, address=f"{HUB}:8002", **settings)
        for party in (COORDINATOR, *PARTIES):
            cluster.start(
                party, ["ip", "netns", "exec", space(party), *FEDIDS, role_of(folder / party), folder / party]
            )

        def cut_off(parties: tuple[str, ...], at_round: int) -> None:
            cluster.wait_for(f"round {at_round}", lambda: cluster.status().round >= at_round)
            for party in parties:
                impair(party, 100)
            time.sleep(arguments.cut)
            status = cluster.status()
            print(
                f"cut off {parties} in round {at_round}; now round {status.round}, missing {status.missing}"
            )
            for party in parties:
                impair(party, arguments.loss)

        cut_off(("west",), 3)
        cut_off(("edge", "north", "east"), cluster.status().round + 2)
        cluster.wait_for(
            "all have the model", lambda: all(ModelStore(folder / s).candidate() for s in SITES), 1800
        )
        cluster.wait_for("the coordinator has stored it", lambda: cluster.has_finished(1))
        cluster.stop(list(cluster.running))
        for record in read_rounds(folder / COORDINATOR / "ledger.sqlite"):
            absent = sorted(set(SITES) - {*record.accepted, *record.excluded})
            print(f"round {record.round}: {record.seconds:.1f} s, absent {absent}, void {record.void}")
        for keeper in KEEPERS:
            found = audit.verify(
                folder / keeper,
                against=folder / COORDINATOR,
                model=folder / COORDINATOR / "model.safetensors",
            )
            print(f"{keeper}: {found.chain.size} blocks verify")
        print(f"finished in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
