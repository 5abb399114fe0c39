"""Synthetic Zeek logs, and a model whose weights are written out, so that its reasons are known."""

import json
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fedids.features.context import DOUBTFUL_PEER, HostContext
from fedids.features.families import FAMILIES
from fedids.features.inputs import Feature, features_of, spans, with_waves
from fedids.features.scaling import Scaling
from fedids.flows import open_parser
from fedids.models.model import Model
from fedids.models.networks import Architecture

DAY = 1_700_006_400  # a midnight, UTC
HOUR = 3600
FIELDS = (
    "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes conn_state "
    "missed_bytes history orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
)
HEADER = "#separator \\x09\n#path\tconn\n#fields\t" + FIELDS.replace(" ", "\t") + "\n"


def flow(
    at, src="10.0.0.1", dst="192.0.2.1", port=443, *, size=900, packets=(10, 10), duration=0.5, uid=None
):
    """One line of conn.log, `at` seconds into the day."""
    uid = uid or f"C{at:.3f}-{src}-{dst}"
    sent, received = packets
    state = "SF" if received else "S0"
    cells = [f"{DAY + at:.6f}", uid, src, 40000, dst, port, "tcp", "-", duration, 0, 0, state, 0, "Sh"]
    return "\t".join(map(str, [*cells, sent, size, received, 500 * received])) + "\n"


def ordinary(hours, start=0, seed=0, an_hour=200, **fixed):
    dice = random.Random(seed)
    return [
        flow(
            start + n * HOUR / an_hour + dice.random(),
            f"10.0.0.{dice.randrange(1, 20)}",
            f"192.0.2.{dice.randrange(1, 9)}",
            **{"size": round(dice.lognormvariate(7, 0.5)), "duration": round(dice.random(), 3), **fixed},
        )
        for n in range(round(hours * an_hour))
    ]


def scan(at, src="10.0.9.9", hosts=300):
    """Make a scan. The model flags its flows from the 31st on, and more confidently the longer it goes on."""
    return [
        flow(at + n / 100, src, f"10.8.{n // 250}.{n % 250}", 22, size=60, packets=(1, 0))
        for n in range(hosts)
    ]


def chat(at, src="10.0.7.7", dst="198.51.100.7", **rest):
    """Make a flow to an IRC port, which the model takes for botnet traffic."""
    return flow(at, src, dst, 6667, **rest)


def write_log(path, *parts):
    lines = sorted((line for part in parts for line in part), key=lambda line: float(line.partition("\t")[0]))
    path.write_text(HEADER + "".join(lines))
    return path


def rule_model(hidden=(2,), botnet="irc"):
    text = (HEADER + flow(0)).encode()
    features = with_waves(features_of(HostContext().extend(open_parser(text).parse(text).table)))
    where, width = spans(features), sum(feature.width for feature in features)
    network = Architecture("mlp", width, hidden, len(FAMILIES))
    vector = np.zeros(network.size, np.float32)
    weights = network.unflatten(vector)
    service = next(feature for feature in features if feature.name == "service").values.index(botnet)
    weights["input.weight"][where["host.src_hosts"].start, 0] = 1
    weights["input.weight"][where["service"].start + service, 1] = 1
    for layer in range(1, len(hidden)):
        weights[f"hidden{layer}.weight"][:2, :2] = np.eye(2)
    weights["output.bias"][1:] = -30
    for unit, family, slope, edge in ((0, "scan", 5, np.log(31.5)), (1, "botnet", 20, 0.5)):
        weights["output.weight"][unit, FAMILIES.index(family)] = slope
        weights["output.bias"][FAMILIES.index(family)] = -slope * edge
    ones = np.ones(width, np.float32)
    logged = np.float32([f.is_number and n == 0 for f in features for n in range(f.width)])
    sensors = (tuple(feature.name for feature in features),)
    return Model(features, sensors, FAMILIES, "family", network, Scaling(logged, 0 * ones, ones), vector)


def always(family):
    """Make a model that is confident that every flow is of this family."""
    model = rule_model()
    weights = np.zeros_like(model.weights)
    model.architecture.unflatten(weights)["output.bias"][FAMILIES.index(family)] = 30
    return replace(model, weights=weights)


def peer_model(odds=1000):
    """A model that gives these odds that a flow to a doubtful peer is a botnet's, and clears all others."""
    features = with_waves([*rule_model().features, Feature(DOUBTFUL_PEER)])
    width = sum(feature.width for feature in features)
    network = Architecture("mlp", width, (1,), len(FAMILIES))
    vector, ones = np.zeros(network.size, np.float32), np.ones(width, np.float32)
    weights = network.unflatten(vector)
    weights["input.weight"][spans(features)[DOUBTFUL_PEER].start, 0] = 1
    weights["output.bias"][1:] = -30
    weights["output.weight"][0, FAMILIES.index("botnet")] = 30 + np.log(odds)
    sensors = (tuple(feature.name for feature in features),)
    return Model(features, sensors, FAMILIES, "family", network, Scaling(0 * ones, 0 * ones, ones), vector)


def foreign_model():
    """A model of another format's columns, which cannot score these logs."""
    model = rule_model()
    features = tuple(replace(one, name=f"other.{n}") for n, one in enumerate(model.features))
    return replace(model, features=features, sensors=(tuple(one.name for one in features),))


def alerts_in(path):
    """The whole lines of a file of ECS alerts."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@contextmanager
def detecting(*arguments, **options):
    """Run `fedids detect --follow` as a real process, which is killed at the end if it still runs."""
    command = [sys.executable, "-m", "fedids", "detect", "--follow", *map(str, arguments)]
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
