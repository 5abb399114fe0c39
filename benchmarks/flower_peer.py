"""Flower with the tuned PyTorch loop: a server, and a process for each client.

benchmarks.race starts these. Inputs arrive encoded, so the peer is spared reading and preparing them.
"""

import json
import socket
import sys
import time
from pathlib import Path

import numpy as np
import torch
from flwr.client import NumPyClient, start_client
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks import torch_peer


class Holder(NumPyClient):
    def __init__(self, path, setup):
        rows = np.load(path)
        self.inputs, self.classes = torch.tensor(rows["inputs"]), torch.tensor(rows["classes"]).long()
        self.model, self.setup = torch_peer.network(setup["widths"]), setup

    def get_parameters(self, config):
        return [tensor.numpy() for tensor in self.model.state_dict().values()]

    def take(self, parameters):
        self.model.load_state_dict(
            dict(zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True))
        )

    def fit(self, parameters, config):
        self.take(parameters)
        torch_peer.tuned(self.model, self.inputs, self.classes, self.setup["batch"], self.setup["epochs"])
        return self.get_parameters({}), len(self.inputs), {}


def serve(folder, setup):
    judge, history = Holder(folder / "validation.npz", setup), []

    def evaluate(round_number, parameters, config):
        judge.take(parameters)
        with torch.no_grad():
            correct = judge.model(judge.inputs).argmax(1) == judge.classes
        history.append({"accuracy": correct.float().mean().item(), "time": time.time()})

    sites = setup["sites"]
    strategy = FedAvg(
        fraction_evaluate=0, min_fit_clients=sites, min_available_clients=sites, evaluate_fn=evaluate
    )
    start_server(
        server_address=f"127.0.0.1:{setup['port']}", config=ServerConfig(setup["rounds"]), strategy=strategy
    )
    (folder / "history.json").write_text(json.dumps(history[1:]))


def join(path, setup):
    client = Holder(path, setup).to_client()
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", setup["port"])) == 0:
                break
        time.sleep(0.1)
    start_client(server_address=f"127.0.0.1:{setup['port']}", client=client, insecure=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # ten clients share the cores already
    torch.manual_seed(0)
    folder, name = Path(sys.argv[1]), sys.argv[2]
    setup = json.loads((folder / "setup.json").read_text())
    if name == "server":
        serve(folder, setup)
    else:
        join(folder / f"{name}.npz", setup)
