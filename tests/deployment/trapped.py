"""The real command line, with traps that stop a party at a chosen step, and a copy of every message.

A trap is an empty file, traps/PARTY/WHEN STEP, with or without a round's number after it. It is sprung once:
"before" and "after" are `kill -9` before the step's work and after it but before its answer is used, and
"frozen" is SIGSTOP. The coordinator's "overdue" moves its clock to the deadline once only frozen sites are
still to answer, since no real deadline is both short and long enough on a loaded machine.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from fedids.deployment.models.store import ModelStore
from fedids.federation.history import read_rounds
from fedids.federation.messages import Message

PROGRAM = (sys.executable, __file__)
# A test fails after so many seconds without a kill, as when a trap is set at a step that never comes.
PATIENCE = 300
ROUND = (
    *("Train", "Deliver", "Propose Commitments", "Reveal", "Measure"),
    *("Propose Verdicts", "Release", "Propose Aggregation"),
)


def set_traps(cluster, party, *traps):
    (cluster.folder / "traps" / party).mkdir(parents=True, exist_ok=True)
    for trap in traps:
        (cluster.folder / "traps" / party / trap).touch()


def finish_despite_kills(cluster, training):
    """Restart whatever is killed, until every trap is sprung and every site has the training's model.

    A frozen site is thawed once a round has closed without it. Returns those that were killed.
    """
    killed, deadline, ledger = [], time.monotonic() + PATIENCE, cluster.folder / "coordinator/ledger.sqlite"
    sites = [name for name in cluster.running if (cluster.folder / name / "site.toml").exists()]
    frozen = [path.parent.name for path in cluster.folder.glob("traps/*/frozen *")]
    while True:
        unsprung = list(cluster.folder.glob("traps/*/*"))
        finished = not unsprung and cluster.has_finished(training)
        if frozen and (rounds := [r for r in read_rounds(ledger) if r.training == training]):
            for name in set(frozen) - {*rounds[-1].accepted, *rounds[-1].excluded}:
                cluster.running[name].send_signal(signal.SIGCONT)
        time.sleep(0.3)
        for name, process in list(cluster.running.items()):
            if process.poll() is not None:
                assert process.returncode == -signal.SIGKILL, cluster.log(name)
                killed.append(name)
                cluster.run(name)
                deadline = time.monotonic() + PATIENCE
        if finished and all(len(ModelStore(cluster.folder / site).entries()) == training for site in sites):
            return killed
        assert time.monotonic() < deadline, (cluster.status(), unsprung)


def step_of(request):
    signed = Message.from_bytes(request).signed
    step = f"Propose {json.loads(signed.body)['kind']}" if signed.kind == "Propose" else signed.kind
    return f"{step} of statistics" if step in ROUND and not signed.round else step


def _trap(folder, when, request):
    name, number = f"{when} {step_of(request)}", Message.from_bytes(request).signed.round
    traps = (folder.parent / "traps" / folder.name / name for name in (name, f"{name} {number}"))
    return next((trap for trap in traps if trap.exists()), None)


def _spring(folder, when, request):
    if trap := _trap(folder, when, request):
        trap.unlink()
        os.kill(os.getpid(), signal.SIGSTOP if when == "frozen" else signal.SIGKILL)


def _trap_party(folder):
    from fedids.deployment.running.parties import DeployedParty

    handle, wire = DeployedParty.handle, folder.parent / "wire" / folder.name
    wire.mkdir(parents=True, exist_ok=True)

    def trapped(party, request):
        _spring(folder, "frozen", request)
        _spring(folder, "before", request)
        answer = handle(party, request)
        stem = f"{time.time_ns()} {step_of(request)}"
        (wire / f"{stem}.in").write_bytes(request)
        (wire / f"{stem}.out").write_bytes(answer)
        _spring(folder, "after", request)
        return answer

    DeployedParty.handle = trapped


def _trap_coordinator(folder):
    from fedids.federation.transports.background import Background
    from fedids.federation.transports.flare.server import FlareTransport

    exchange, leaps = FlareTransport.exchange, []
    Background.now = lambda _: time.monotonic() + sum(leaps)

    def trapped(transport, requests, timeout):
        request = next(iter(requests.values()))
        _spring(folder, "before", request)
        if overdue := _trap(folder, "overdue", request):
            overdue.unlink()
            late = {name: r for name, r in requests.items() if _trap(folder.with_name(name), "frozen", r)}
            answers = exchange(transport, {name: requests[name] for name in requests.keys() - late}, timeout)
            answers |= exchange(transport, late, 2)
            leaps.append(timeout)
        else:
            answers = exchange(transport, requests, timeout)
        _spring(folder, "after", request)
        return answers

    FlareTransport.exchange = trapped


if __name__ == "__main__":
    from fedids.cli.main import main

    (_trap_coordinator if sys.argv[1] == "coordinator" else _trap_party)(Path(sys.argv[2]))
    main()
