"""`fedids up`: what it runs, how it keeps that running, and its systemd unit."""

import shlex
import shutil
import stat
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from fedids.core.errors import FedidsError
from fedids.core.settings import check_settings
from fedids.deployment.folders import SiteChoices, create_party, site_tables
from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.deployment.running.services import Service, services_of
from fedids.deployment.running.supervisor import Supervisor, supervise
from fedids.deployment.running.systemd import write_unit
from fedids.deployment.settings import FederationSettings
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from fedids.federation.transports.flare import Address
from fedids.simulation.synthetic import traffic
from tests.deployment.checks import edit
from tests.detection.support import rule_model
from tests.paths import STORED

SHELL = ("/bin/sh", "-c")
HELD = {
    "acme": {"coordinator": True, "keeper": "core", "site": "north"},
    "birch": {"keeper": "edge", "site": "east"},
    "cedar": {"keeper": "cable", "site": "south"},
}
LISTS = {"keepers": ["core", "edge", "cable"], "sites": ["north", "east", "south"]}


def settings_of(address="192.0.2.7:8002", **given):
    return check_settings({"address": address, "epsilon": "off", **given}, FederationSettings)


def site_in(organisation, logs="logs"):
    tables = site_tables(None, SiteChoices((str(logs),), None))
    create_party(organisation / "north", "site", "north", Address("127.0.0.1", 1), b"", tables)
    return organisation / "north"


def tend_until(supervisor, wanted, done):
    deadline = time.monotonic() + 300
    while not done():
        assert time.monotonic() < deadline
        supervisor.reconcile(wanted, 0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("given", "binding"),
    [
        (LISTS, "0.0.0.0:8002"),
        ({**LISTS, "address": "localhost:8002"}, "localhost:8002"),
        ({**LISTS, "listen": "10.0.0.5"}, "10.0.0.5:8002"),
        ({"organisations": HELD}, "192.0.2.7:8002"),
        ({"organisations": HELD, "listen": "0.0.0.0:9000"}, "0.0.0.0:9000"),
    ],
)
def test_a_new_file_binds_its_address_and_an_earlier_one_what_it_did(given, binding):
    assert str(settings_of(**given).binding) == binding


def test_a_public_name_that_is_loopback_here_is_not_bound_in_silence(monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", lambda _: "127.0.1.1")
    with pytest.raises(FedidsError, match="which nobody else reaches"):
        _ = settings_of("ops.example.net:8002", organisations=HELD).binding


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"birch": {"coordinator": True}}, "exactly one"),
        ({"delta": {}}, "delta holds nothing"),
        ({"delta": {"site": "north"}}, "two parties are named north"),
        ({"delta": {"keeper": ["a", "b"]}}, "organisations.delta.keeper"),
        ({"cedar": {"site": "south"}}, "at least 3"),
    ],
)
def test_a_mistake_in_the_organisations_is_named(changes, complaint):
    with pytest.raises(FedidsError, match=complaint):
        settings_of(organisations=HELD | changes)


def test_folders_of_the_first_release_are_run_as_they_are(tmp_path):
    with tarfile.open(STORED / "founded-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    names = {
        party: [one.name for one in services_of(tmp_path / party)]
        for party in ("coordinator", "core", "east")
    }
    assert names == {
        "coordinator": ["coordinator", "console coordinator"],
        "core": ["keeper core"],
        "east": ["site east", "detector east", "console east"],
    }


@pytest.mark.slow
def test_the_detector_runs_before_the_site_is_admitted_and_takes_up_the_first_promoted_model(tmp_path):
    site = site_in(tmp_path / "acme", traffic.write_live_logs(tmp_path, 100)["north"].attacked)
    assert [service.name for service in services_of(site.parent)] == ["detector north", "console north"]

    def status():
        with Store(site / "state") as store:
            return store.status()

    with closing(Supervisor()) as supervisor:
        tend_until(supervisor, services_of(site)[:1], (site / "alerts.jsonl").exists)
        tend_until(
            supervisor,
            services_of(site)[:1],
            lambda: (site / "state" / FILE_NAME).exists() and status().rows_read,
        )
        before, models = status(), ModelStore(site)
        assert before.model == ""
        models.add(rule_model(), 1, Comparison(candidate=Figures()))
        models.promote()
        tend_until(supervisor, services_of(site)[:1], lambda: status().model)
    assert status().rows_read == before.rows_read


def test_the_detector_is_given_the_sites_settings_file(tmp_path):
    site = site_in(tmp_path / "acme")
    text = (site / "site.toml").read_text()
    (site / "site.toml").write_text(text.replace('# settings = "detection', 'settings = "detection'))
    detector = services_of(site)[0]
    assert detector.folder == site
    assert "--settings=detection.toml" in detector.words


def test_what_dies_starts_again_after_ever_longer_pauses(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fedids.deployment.running.supervisor._FIRST_PAUSE", 0.01)
    caplog.set_level("INFO", "fedids")
    script = "sleep 600 & echo $! >> strays; printf 'fedids: last \\033words' >&2; kill -9 $$"
    with closing(Supervisor(SHELL)) as supervisor:
        tend_until(supervisor, [Service("keeper", tmp_path, (script,))], lambda: "in 0.04 s" in caplog.text)
        strays = [int(pid) for pid in (tmp_path / "strays").read_text().split()]
        tend_until(supervisor, [], lambda: all(map(has_ended, strays)))
    assert len(strays) == 3
    assert "keeper: last \ufffdwords" in caplog.text
    assert "keeper was killed by signal 9, and starts again in 0.01 s" in caplog.text


def test_what_ignores_sigterm_is_killed_and_a_consoles_address_is_in_no_log(tmp_path, caplog, capfd):
    caplog.set_level("INFO", "fedids")
    address = tmp_path / "console.url"
    service = Service("console", tmp_path, ("trap '' TERM; echo token=$$; exec sleep 600",), address)
    with closing(Supervisor(SHELL, stop_seconds=0.1)) as supervisor:
        tend_until(supervisor, [service], lambda: address.exists() and address.read_text())
        assert stat.S_IMODE(address.stat().st_mode) == 0o600
        pid = int(address.read_text().removeprefix("token="))
    assert has_ended(pid)
    assert not address.exists()
    assert "token" not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.slow
def test_no_service_outlives_a_supervisor_that_is_killed(tmp_path):
    script = """
import os, pathlib
from fedids.deployment.running.supervisor import Service, Supervisor
supervisor, pid = Supervisor(("/bin/sh", "-c")), pathlib.Path("pid")
while not (pid.exists() and pid.read_text()):
    supervisor.reconcile([Service("site", pid.parent, ("echo $$ > pid; exec sleep 600",))])
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == -9
    with closing(Supervisor()) as idle:
        tend_until(idle, [], lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_one_supervisor_runs_a_folder(tmp_path):
    site = site_in(tmp_path)
    with pytest.raises(FedidsError, match=r"is running .* already"):
        supervise(site, lambda: supervise(site, lambda: True))


def test_the_home_networks_chosen_on_joining_reach_the_detector(tmp_path):
    tables = site_tables(None, SiteChoices(("logs",), None, home=("198.51.100.0/24",)))
    create_party(tmp_path / "north", "site", "north", Address("127.0.0.1", 1), b"", tables)
    (detector,) = (one for one in services_of(tmp_path / "north") if one.name == "detector north")
    assert "--home=198.51.100.0/24" in detector.words


def test_the_unit_can_write_wherever_the_site_does_and_each_such_folder_exists(tmp_path):
    site = site_in(tmp_path / "acme")
    for name in ("state", "models", "logs"):
        (tmp_path / "disk" / name).mkdir(parents=True)
        (site / name).symlink_to(tmp_path / "disk" / name)
    options = f'options = ["--to", "{tmp_path}/siem/new/alerts.jsonl"]  #'
    edit(site / "site.toml", ("# options =", options))
    (line,) = (
        line for line in write_unit(site.parent, tmp_path).read_text().splitlines() if "ReadWrite" in line
    )
    listed = [Path(word) for word in shlex.split(line.removeprefix("ReadWritePaths="))]
    assert listed == [tmp_path / name for name in ("acme", "disk/models", "disk/state", "siem/new")]
    assert all(path.is_dir() for path in listed)
    (tmp_path / "disk/state").rmdir()
    with pytest.raises(FedidsError, match="state leads nowhere"):
        write_unit(site.parent, tmp_path)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("name", ["acme", 'a "100%i" $HOME\\é'])
def test_systemd_accepts_the_unit_and_reads_its_paths_as_they_are(tmp_path, name):
    site = site_in(tmp_path / name)
    edit(site / "site.toml", ('"alerts.jsonl"', f'"{tmp_path}/log/alerts.jsonl"'))
    unit = write_unit(site.parent, tmp_path / "units")

    def verify(**environment):
        command = ["systemd-analyze", "verify", unit]
        return subprocess.run(command, capture_output=True, text=True, check=False, env=environment)

    # A line that it cannot use is only a warning, so its silence is the check.
    assert (verify().returncode, verify().stderr) == (0, "")
    understood = verify(SYSTEMD_LOG_LEVEL="debug").stdout
    assert f"ReadWritePaths: {site.parent} {tmp_path}/log\n" in understood
    assert f"User: {site.owner()}\n" in understood
    edit(unit, ("KillMode=mixed", "KillMode=mixt"))
    assert "mixt" in verify().stderr
