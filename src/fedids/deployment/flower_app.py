"""The roles as a Flower app, for `flwr run`.

The run's and each node's configuration name a party's `folder`.
"""

import time
from contextlib import closing
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedids.deployment.folders import party_settings
from fedids.deployment.running.parties import DeployedParty
from fedids.deployment.running.status import log_to_stderr
from fedids.federation.transports.flower import FlowerTransport, client_app

server = ServerApp()


@server.main()
def _coordinate(grid: Grid, context: Context) -> None:
    """Finish the training that is under way or due, hand the model out, and end."""
    from fedids.deployment.running.coordinating import DeployedCoordinator

    log_to_stderr()
    coordinator = DeployedCoordinator(Path(str(context.run_config["folder"])))
    coordinator.attach(FlowerTransport(grid))
    with closing(coordinator.role):
        while not coordinator.attend():
            time.sleep(1)


def _folder(context: Context) -> Path:
    return Path(str(context.node_config["folder"]))


client = client_app(
    name_of=lambda context: party_settings(_folder(context)).name,
    party_of=lambda context: DeployedParty(_folder(context)),
)
