"""Both ends of each network transport as real processes, with a party that does as its message says."""

import json
import os
import socket
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

from fedids.deployment.joining import certificates
from fedids.federation.transports import flare
from fedids.federation.transports.inprocess import InProcess
from harness.flower_network import run_on_flower
from harness.processes import Processes, free_port
from tests.paths import ROOT

NAMES = ("north", "south")

FLOWER_PROJECT = """
[project]
name = "contract"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedids"
components = { serverapp = "app:server", clientapp = "app:client" }
config = { port = 0 }
"""
FLOWER_APP = """
from flwr.serverapp import ServerApp
from fedids.federation.transports.flower import FlowerTransport, client_app
from tests.federation.transports.ends import Obedient, relay

server = ServerApp()
server.main()(lambda grid, context: relay(FlowerTransport(grid), context.run_config["port"]))
client = client_app(lambda c: c.node_config["name"], lambda c: Obedient(c.node_config["name"]))
"""


class Obedient:
    def __init__(self, name):
        self.name = name

    def handle(self, message):
        if message == b"fail":
            raise RuntimeError("as told")
        if message == b"die":
            os._exit(0)
        if message.startswith(b"meet "):
            mine, other = map(Path, json.loads(message[5:]))
            mine.touch()
            deadline = time.monotonic() + 200
            while not other.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            return b"met" if other.exists() else b"alone"
        return self.name.encode() + message


def meet(mine, other):
    """A request that is answered once the file `other` exists."""
    return b"meet " + json.dumps([str(mine), str(other)]).encode()


def relay(transport, port, **extras):
    """Make the test's calls on a transport that has to live in this process."""

    def exchange(requests, timeout):
        answers = transport.exchange({name: bytes.fromhex(text) for name, text in requests.items()}, timeout)
        return {name: answer.hex() for name, answer in answers.items()}

    calls = {"exchange": exchange, "connected": lambda: sorted(transport.connected()), **extras}
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rw") as stream:
        for line in stream:
            name, *arguments = json.loads(line)
            print(json.dumps(calls[name](*arguments)), file=stream, flush=True)


class Relayed:
    def __init__(self, processes, folder):
        self.processes, self.folder = processes, folder
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]

    def accept(self):
        self.listener.settimeout(300)
        with self.listener, self.listener.accept()[0] as connection:
            self.stream = connection.makefile("rw")
        self.wait_for(*NAMES)

    def wait_for(self, *names):
        self.processes.wait_for("the parties connect", lambda: set(names) <= set(self.call("connected")), 300)

    def call(self, *words):
        print(json.dumps(words), file=self.stream, flush=True)
        return json.loads(self.stream.readline())

    def exchange(self, requests, timeout):
        answers = self.call("exchange", {name: request.hex() for name, request in requests.items()}, timeout)
        return {name: bytes.fromhex(text) for name, text in answers.items()}

    def start_party(self, name):
        self.processes.start(name, [sys.executable, "-m", __name__, self.folder / name, self.address])


def provision(folder, names):
    root = certificates.create_authority(folder / "coordinator", "test")
    for name in names:
        request = certificates.signing_request(folder / name, name)
        certificates.credentials_of(folder / name).root.write_bytes(root)
        certificates.install(folder / name, certificates.issue(folder / "coordinator", name, request))


def in_process(_):
    return closing(InProcess({name: Obedient(name) for name in NAMES}, workers=4))


@contextmanager
def on_flare(folder):
    provision(folder, ["coordinator", *NAMES])
    with Processes(folder, {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}) as processes:
        relayed = Relayed(processes, folder)
        relayed.address = flare.Address("127.0.0.1", free_port())
        processes.start(
            "coordinator",
            [sys.executable, "-m", __name__, folder / "coordinator", relayed.address, relayed.port],
        )
        for name in NAMES:
            relayed.start_party(name)
        relayed.accept()
        yield relayed


@contextmanager
def on_flower(folder):
    (folder / "app").mkdir()
    (folder / "app/pyproject.toml").write_text(FLOWER_PROJECT)
    (folder / "app/app.py").write_text(FLOWER_APP)
    with Processes(folder, {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}) as processes:
        relayed = Relayed(processes, folder)
        nodes = {name: f'name="{name}"' for name in NAMES}
        run_on_flower(processes, folder / "home", folder / "app", nodes, f"port={relayed.port}")
        relayed.accept()
        yield relayed


def command_party(transport, name, topic, body):
    """Send what FLARE's own administration would, leaving out the header that asks for authorisation."""
    from nvflare.fuel.f3.message import Message as CellMessage
    from nvflare.private.admin_defs import Message as Command

    request = CellMessage(payload=Command(topic, body))
    reply = transport.cell.send_request(
        channel="admin", topic="admin", target=name, request=request, timeout=3
    )
    return getattr(reply.payload, "body", None)


def main(folder, address, port=None):
    folder, address = Path(folder), flare.Address.parse(address)
    credentials = certificates.credentials_of(folder)
    if port:
        transport = flare.listen(folder / "flare", address, credentials)
        relay(
            transport, int(port), bar=transport.bar, command=lambda *words: command_party(transport, *words)
        )
    else:
        link = flare.dial(folder / "flare", address, credentials, folder.name, Obedient(folder.name))
        while True:
            link.connected()
            time.sleep(0.2)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        print(repr(error), flush=True)
    os._exit(0)
