"""Flower's SecAgg+ with clients that do no training, timed round by round."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

from fedids.core.storage import write_file

STEP = 0.1


class Idle(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + STEP], 1000, {}


class Kept(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        self.latest, metrics = super().aggregate_fit(server_round, results, failures)
        return self.latest, metrics


client = ClientApp(client_fn=lambda context: Idle().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def _main(grid, context):
    config, seconds = context.run_config, []
    strategy = Kept(
        fraction_evaluate=0,
        min_fit_clients=config["sites"],
        min_available_clients=config["sites"],
        initial_parameters=ndarrays_to_parameters([np.zeros(config["size"], np.float32)]),
    )
    secure = SecAggPlusWorkflow(num_shares=5, reconstruction_threshold=3)

    def timed(grid, context):
        context.client_manager.wait_for(config["sites"])
        began = time.perf_counter()
        secure(grid, context)
        seconds.append(time.perf_counter() - began)

    DefaultWorkflow(fit_workflow=timed)(
        grid, LegacyContext(context, ServerConfig(config["rounds"]), strategy)
    )
    assert np.allclose(parameters_to_ndarrays(strategy.latest)[0], STEP * config["rounds"], atol=1e-2)
    write_file(Path(config["out"]), json.dumps(seconds).encode())
