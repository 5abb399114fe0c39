"""`fedids doctor` passes a sound set-up, and names each fault with its remedy."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from fedids.deployment.folders import UPLINK_TABLES
from fedids.deployment.joining import certificates
from fedids.deployment.running.scheduler import request_training
from fedids.deployment.running.status import StatusWriter
from fedids.deployment.upkeep.backup import back_up
from fedids.deployment.upkeep.doctor import examine, machine
from fedids.deployment.upkeep.restore import restore
from fedids.detection.run import detect
from fedids.federation.restored.mark import read_mark
from fedids.federation.transports.flare.tls import tls_context
from fedids.ledger.audit import verify
from fedids.ledger.pruning import prune
from fedids.secagg.identity import Identity
from tests.command import command
from tests.deployment.checks import edit
from tests.deployment.running.test_service import original, until_idle  # noqa: F401
from tests.deployment.test_upgrade import running
from tests.paths import STORED

pytestmark = pytest.mark.slow

LOG = STORED / "run-1/conn.log"


@pytest.fixture(scope="module")
def trained(original, tmp_path_factory):  # noqa: F811
    """A federation after one training, with backups from before it. Its address is a port of this test's."""
    home = shutil.copytree(original, tmp_path_factory.mktemp("trained") / "home")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for path in home.glob("*/*.toml"):
            (line,) = (line for line in path.read_text().splitlines() if line.startswith("address"))
            edit(path, (line, f'address = "127.0.0.1:{server.getsockname()[1]}"'))
        for name in ("coordinator", "core", "north"):
            back_up(home / name, home / f"{name}.tar.gz")
        with running(home) as coordinator:
            until_idle(coordinator)
        with answering(server, tls_context(certificates.credentials_of(home / "coordinator"), serving=True)):
            yield home


@contextmanager
def answering(server, context):
    def serve():
        with suppress(OSError):
            while connection := server.accept()[0]:
                with suppress(OSError), connection, context.wrap_socket(connection, server_side=True):
                    pass

    (thread := threading.Thread(target=serve)).start()
    try:
        yield
    finally:
        server.shutdown(socket.SHUT_RDWR)
        thread.join()


@pytest.fixture
def home(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "home")


def problems(folder, *logs):
    return {result.check: result.text for result in examine(folder, logs) if result.level == "problem"}


def test_a_sound_organisation_passes_and_is_left_as_it_was(home):
    shutil.rmtree(home / "coordinator")  # whose port is taken
    before = {
        path: path.read_bytes() for path in home.rglob("*") if path.is_file() and path.suffix != ".sqlite-shm"
    }
    said = command("doctor", home)
    for fact in (
        "the coordinator answers",
        "pass the audit",
        "is read as zeek",
        "only receives the model",
        "No problem found",
    ):
        assert fact in said
    assert all(path.read_bytes() == content for path, content in before.items())


def forge(folder):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as db, db:
        db.execute("UPDATE blocks SET outcome = outcome || ' ' WHERE number = 3")


def rekey(folder):
    (folder / "identity.key").unlink()
    Identity.create(folder, folder.name)


def shorten(folder):
    request = certificates.signing_request(folder, folder.name)
    certificates.install(
        folder, certificates.issue(folder.parent / "coordinator", folder.name, request, timedelta(days=9))
    )


def run_tomorrow(folder):
    status = json.loads((folder / "status.json").read_text())
    (folder / "status.json").write_text(
        json.dumps(status | {"updated": str(datetime.now(UTC) + timedelta(days=1))})
    )


def editing(name, *change):
    return lambda folder: edit(folder / name, change)


@pytest.mark.parametrize(
    ("name", "fault", "check", "words"),
    [
        ("core", editing("keeper.toml", "address", "adress"), "settings", "did you mean address"),
        ("core", lambda f: (f / "identity.key").chmod(0o644), "permissions", "chmod 600"),
        ("core", rekey, "keys", "does not hold the keys that core joined with"),
        ("core", lambda f: (f / "tls/private.key").unlink(), "certificates", "private.key is missing"),
        (
            "core",
            lambda f: shutil.copy(f.parent / "edge/tls/private.key", f / "tls"),
            "certificates",
            "do not belong",
        ),
        ("core", shorten, "certificates", "expires on"),
        ("core", forge, "ledger", "block 3 fails the audit"),
        ("core", lambda f: (f / "ledger.sqlite").unlink(), "ledger", "missing or empty"),
        ("core", lambda f: (f / "charter.json").unlink(), "settings", "in no federation yet"),
        ("core", run_tomorrow, "clock", "set this one by NTP"),
        ("north", editing("site.toml", "logs/*.log", "lugs/*.log"), "logs", "nothing matches"),
        ("north", lambda f: (f / "logs/conn.log").write_bytes(bytes(range(256)) * 9), "logs", "conn.log"),
        ("north", editing("site.toml", '# label_file = "l', 'label_file = "l'), "logs", "labels.csv"),
        (
            "north",
            editing("site.toml", '\nepsilon = "off"', "\nepsilon = 2.0"),
            "privacy",
            "would refuse a training",
        ),
        (
            "north",
            lambda f: (f / "site.state").rename(f / "privacy.spent"),
            "privacy",
            "site.state is missing",
        ),
        ("north", lambda f: (f / "models/1.safetensors").write_bytes(b"x"), "model", "1.safetensors"),
    ],
)
def test_each_fault_is_named_once(home, name, fault, check, words):
    fault(home / name)
    found = problems(home / name)
    assert list(found) == [check]
    assert words in found[check]


def test_the_coordinator_hears_of_a_taken_port_unapproved_settings_and_missing_parties(home):
    centre = home / "coordinator"
    assert list(problems(centre)) == ["network"]
    edit(centre / "coordinator.toml", ("rounds = 2", "rounds = 3"))
    with closing(StatusWriter(centre, "coordinator", "coordinator")) as status:
        status.report(missing=("edge",))
        found = problems(centre)
    assert list(found) == ["settings", "process"]
    assert "federation propose" in found["settings"]


def test_a_silent_coordinator_a_full_disk_and_a_missing_extra_are_all_told(home, monkeypatch):
    usage = shutil.disk_usage(home)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=10**6))
    monkeypatch.setattr(machine, "find_spec", lambda name: None if name == "nvflare" else name)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        (home / "core/keeper.toml").write_text(
            f'name = "core"\naddress = "127.0.0.1:{deaf.getsockname()[1]}"'
        )
        found = problems(home / "core")
    assert list(found) == ["disk", "packages", "network"]
    assert "pip install '.[flare]'" in found["packages"]
    assert "nothing listens there" in found["network"]


def test_a_regions_place_in_its_parent_needs_no_logs(home):
    settings = (home / "north/site.toml").read_text()
    (home / "north/site.toml").write_text(
        settings.partition("[data]")[0] + UPLINK_TABLES + "[keepers]" + settings.rpartition("[keepers]")[2]
    )
    shutil.rmtree(home / "north/logs")
    assert problems(home / "north") == {}


def test_a_sensor_is_checked_and_backed_up_without_the_training_libraries(tmp_path):
    state, log = tmp_path / "state", Path(shutil.copy(LOG, tmp_path))
    assert problems(state, log) == {}
    assert "no such file" in problems(state, tmp_path / "other.log")["logs"]
    detect(None, log, state=state)
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'optax', 'scipy', 'lightgbm', 'nvflare']))\n"
        "from fedids.cli.main import app\n"
        "app(['backup', 'state', 'b'], standalone_mode=False)\n"
        "app(['restore', 'b', 'back'], standalone_mode=False)\n"
        "open('back/state.sqlite', 'r+b').write(bytes(99)); app(['doctor', 'back', 'conn.log', '--json'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1, done.stderr
    found = {result["check"]: result for result in json.loads(done.stdout)}
    assert "fedids recover back" in found["detector"]["text"]
    assert found["logs"]["level"] == "ok"


def test_a_coordinator_a_keeper_and_a_site_come_back_together_from_before_the_founding(home):
    for name in ("coordinator", "core", "north"):
        shutil.rmtree(home / name)
        with (home / f"{name}.tar.gz").open("rb") as archive:
            restore(archive, home / name)
    assert any("restored from a backup" in result.text for result in examine(home / "core"))
    with running(home) as coordinator:
        assert until_idle(coordinator).training == 1
        request_training(home / "coordinator")
        assert [until_idle(coordinator).training for _ in range(2)] == [2, 2]  # a request is granted once
        assert prune(home / "core/ledger.sqlite").blocks == 4
    assert verify(home / "coordinator", against=home / "core").model_block
    assert all(read_mark(home / name).reached for name in ("coordinator", "core", "north"))
    assert problems(home / "north") == {}
