"""Running a coordinator on FLARE."""

import threading
import time
from pathlib import Path
from typing import NoReturn

from fedids.core.errors import FedidsError
from fedids.deployment.folders import federation_settings
from fedids.deployment.joining.registrar import await_founders, listen
from fedids.deployment.running.coordinating import DeployedCoordinator
from fedids.deployment.running.regional import RegionalCoordinator
from fedids.deployment.running.uplink import parent_charter


def serve_coordinator(folder: Path) -> NoReturn:
    parent = parent_charter(folder, federation_settings(folder))
    listening = await_founders(folder)
    coordinator = (RegionalCoordinator if parent else DeployedCoordinator)(folder)
    status_writer = coordinator.status_writer
    status_writer.warn_of_expiry()
    transport = listening or listen(folder)
    coordinator.attach(transport, transport.bar)

    def watch() -> NoReturn:
        while True:
            connected, parties = transport.connected(), coordinator.parties
            status_writer.report(
                connected=tuple(sorted(parties & connected)), missing=tuple(sorted(parties - connected))
            )
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    while True:
        try:
            coordinator.attend()
            time.sleep(0.5)
        except (FedidsError, OSError) as error:
            status_writer.fail_with(error)
            time.sleep(coordinator.settings.timing.check_seconds)
