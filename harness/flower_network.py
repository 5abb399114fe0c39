"""A SuperLink and its SuperNodes on loopback, with all that would call out turned off."""

import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from fedids.core.storage import write_file
from harness.processes import Processes, free_port

_PROGRAMS = Path(sys.executable).parent


def run_on_flower(
    processes: Processes, home: Path, app: Path, nodes: Mapping[str, str], run_config: str
) -> None:
    """Start the engine, with a SuperNode for each name and node configuration, then `flwr run` as "run"."""
    port = free_port()
    processes.environment |= {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "FLWR_HOME": str(home),
        "PATH": f"{_PROGRAMS}:{processes.environment['PATH']}",
    }
    address = f"127.0.0.1:{port}"
    connection = f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{address}"\ninsecure = true\n'
    write_file(home / "config.toml", connection.encode())
    link = ["--insecure", "--disable-runtime-dependency-installation", "--port", port]
    processes.start("superlink", [_PROGRAMS / "flower-superlink", *link])
    processes.wait_for("the SuperLink listens", lambda: _listens(port))
    for name, config in nodes.items():
        node = ["--insecure", "--superlink", address, "--port", free_port(), "--node-config", config]
        processes.start(name, [_PROGRAMS / "flower-supernode", *node])
    start_run(processes, app, run_config)


def start_run(processes: Processes, app: Path, run_config: str) -> None:
    """Start `flwr run` as "run", on the engine that is running."""
    processes.start("run", [_PROGRAMS / "flwr", "run", app, "here", "--stream", "--run-config", run_config])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
