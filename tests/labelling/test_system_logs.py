"""Labels for flows from the findings in hosts' own logs, on synthetic traffic."""

import random
from collections import Counter

import pytest

from fedids.deployment.running.site_rows import read_rows
from fedids.deployment.settings import DataSettings
from fedids.detection.run import detect
from tests.detection.support import HOUR, flow, ordinary, write_log
from tests.flows.system_log_lines import login, request, router_records

SERVER, OTHER_SERVER, ATTACKER = "10.0.1.80", "10.0.1.81", "203.0.113.9"


def visit(at, src, dice):
    size, packets = dice.randrange(2000, 9000), (dice.randrange(15, 40), dice.randrange(20, 90))
    return flow(at, src, SERVER, 80, size=size, packets=packets, duration=dice.uniform(3, 9))


def write_site(folder, seed, attacker=ATTACKER, with_log=True):
    """Visitors browse for three hours. The attacker does too, and then sends one injection a connection."""
    dice, flows, lines = random.Random(seed), [], []
    for n in range(900):
        at, src = 12 * n + dice.random(), attacker if n < 5 else f"198.51.100.{dice.randrange(1, 60)}"
        flows.append(visit(at, src, dice))
        lines.append((at + 1, request(at + 1, src, f"/page{n % 9}")))
    for n in range(200):
        at = HOUR + 20 * n + dice.uniform(0, 12)
        flows.append(
            flow(at, attacker, SERVER, 80, size=dice.randrange(600, 800), packets=(5, 4), duration=0.05)
        )
        lines.append((at, request(at, attacker, f"/item?id={n}%27+or+1=1--+", 403)))
    folder.mkdir()
    write_log(
        folder / "conn.log", flows, ordinary(3, seed=seed), [flow(HOUR + 500, attacker, OTHER_SERVER, 25)]
    )
    if with_log:
        (folder / "access.log").write_text("".join(line for _, line in sorted(lines)))
    return folder


def labels_by(folder, paths, **match):
    table = read_rows(folder, DataSettings(paths=paths, self_labels=True), unlabelled=True)
    return Counter(table.filter(**match)["label"])


@pytest.mark.slow
def test_only_the_flows_that_carried_the_injections_are_labelled_as_attacks(tmp_path):
    write_site(tmp_path / "logs", 0)
    assert labels_by(tmp_path, ["logs/*.log"], src_ip=ATTACKER) == {"web-attack": 200, None: 6}
    assert set(labels_by(tmp_path, ["logs"], src_ip="198.51.100.7")) == {"benign"}
    assert labels_by(tmp_path, ["logs/conn.log"], src_ip=ATTACKER) == {"benign": 206}
    (incident,) = detect(None, tmp_path / "logs").incidents
    assert f"injection at {SERVER}" in incident.summary


def test_guesses_label_their_own_connections_and_no_slip_of_the_hand(tmp_path):
    tries = [(ATTACKER, n) for n in range(12)] + [("198.51.100.7", n) for n in range(2)]
    flows = [flow(5 * n, src, SERVER, 22).replace("\t40000\t", f"\t{41000 + n}\t") for src, n in tries]
    write_log(tmp_path / "conn.log", flows, [flow(20, ATTACKER, OTHER_SERVER, 22)])
    (tmp_path / "auth.log").write_text("".join(sorted(login(5 * n, src, port=41000 + n) for src, n in tries)))
    assert labels_by(tmp_path, ["*.log"], dst_port=22) == {"brute-force": 12, "benign": 2, None: 1}


def test_a_routers_records_are_labelled_as_a_sensors_connections_are(tmp_path):
    guesses = [(5 * n, ATTACKER, 41000 + n, SERVER, 22) for n in range(12)]
    injections = [(100 + 20 * n, ATTACKER, 42000 + n, SERVER, 80) for n in range(8)]
    elsewhere = [(500, ATTACKER, 43000, OTHER_SERVER, 22), (600, ATTACKER, 43001, SERVER, 80)]
    (tmp_path / "router.log").write_text(router_records(guesses + injections + elsewhere))
    (tmp_path / "auth.log").write_text("".join(login(at, src, port=port) for at, src, port, *_ in guesses))
    lines = (request(at, src, f"/?id={at}%27+or+1=1--+", 403) for at, src, *_ in injections)
    (tmp_path / "access.log").write_text("".join(lines))
    assert labels_by(tmp_path, ["*.log"], src_ip=ATTACKER) == {"brute-force": 12, "web-attack": 8, None: 2}


def test_sites_without_labels_learn_a_web_attack_that_flows_alone_do_not_give_away(fedids, tmp_path):
    sites = [f"--site={name}={write_site(tmp_path / name, seed)}" for seed, name in enumerate("abc")]
    fedids("simulate", "--out", tmp_path / "run", *sites, "--home", "10.0.0.0/8")
    elsewhere = write_site(tmp_path / "elsewhere", 9, "203.0.113.77", with_log=False)
    assert detect(None, elsewhere).incidents == []
    found = detect(tmp_path / "run/model.safetensors", elsewhere).incidents
    assert {(one.family, one.host) for one in found if one.severity != "low"} == {
        ("web-attack", "203.0.113.77")
    }
