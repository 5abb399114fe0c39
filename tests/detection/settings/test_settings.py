"""A site's settings file, as `fedids settings` writes it and `detect` reads it."""

import re
import subprocess
import tomllib

import pytest

from fedids.core.errors import FedidsError
from fedids.core.settings import setting_keys
from fedids.detection.model.calibration import calibrate
from fedids.detection.model.thresholds import Calibration
from fedids.detection.run import detect
from fedids.detection.settings import Settings, settings_from
from fedids.detection.settings.template import EXAMPLES
from fedids.detection.thresholds import Thresholds
from tests.command import command
from tests.detection.office import HOST, SERVER, Conn, calls, clock, outside, write_conns, write_lookups
from tests.detection.peers.test_network_owners import COUNTRY, SYSTEM, WHOLE, database
from tests.detection.support import alerts_in, chat, detecting, ordinary, rule_model, write_log

BEACON = calls(clock(290, 8, 0.2, 9), port=4444)


def written(folder, text):
    (folder / "settings.toml").write_text(text)
    return folder / "settings.toml"


def test_the_written_defaults_read_back_as_the_defaults(tmp_path):
    command("settings", file := tmp_path / "settings.toml")
    assert settings_from(file) == Settings()
    assert command("settings") == file.read_text()
    thresholds = tomllib.loads(file.read_text())["thresholds"]
    keys = {f"weights.{name}" for name in thresholds.pop("weights")} | set(thresholds)
    assert keys == set(setting_keys(Thresholds))


def test_the_examples_work_once_they_are_uncommented(tmp_path):
    text = command("settings")
    for example in filter(None, EXAMPLES.splitlines()):
        text = text.replace(f"\n# {example}\n", f"\n{example}\n", 1)
    settings = settings_from(written(tmp_path, text))
    assert (list(settings.tenants), len(settings.rules), settings.thresholds) == (["west"], 2, Thresholds())
    log = write_conns(tmp_path / "conn.log", BEACON)
    runs = [detect(None, log, state=tmp_path / "state", settings=given) for given in (settings, None)]
    assert [len(run.incidents) for run in runs] == [1, 0]


def test_a_file_is_not_overwritten(tmp_path):
    with pytest.raises(FedidsError, match="exists already"):
        command("settings", file := written(tmp_path, "mine"))
    assert file.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[thresholds]\nswept_host = 3",
            "no setting thresholds.swept_host; did you mean thresholds.swept_hosts?",
        ),
        ("[thresholds.weights]\nregular = 9", "thresholds.weights.regular is 9"),
        ('[thresholds]\njitter = "0.2"', "thresholds.jitter is '0.2'"),
        ('[roles]\nresolver = ["10.0.0"]', "roles.resolver.0: '10.0.0' is not an address"),
        ('[tenants.west]\nsensor = "a"', "in a tenant, there is no setting sensor; did you mean sensors?"),
        ('[tenants."a b"]', "'a b' cannot be a name"),
        ('[tenants.a]\nsensors = "s"\n[tenants.b]\nsensors = "s"', "two tenants have the sensor 's'"),
        ('[lists]\nwell_known = ["http://a.example/"]', "lists.well_known.0: 'http://a.example/' is not"),
        ('[lists]\nwell_known_files = "none.txt"', "cannot read the list"),
        ('[lists]\nwell_known_files = "conn.log"', "conn.log, line 4"),
        ('[lists]\ndatabases = "conn.log"', "is not a database in MaxMind's format"),
        (
            '[[rules]]\nname = "r"\nprots = 1',
            "in the rule 'r', there is no setting prots; did you mean ports?",
        ),
        ("[[rules]]\nports = 1", "rules.0.name is missing"),
        ('[[rules]]\nname = "r"\nports = 70000', "rules.0.ports.0: 70000 is not a port"),
        ('[[rules]]\nname = "r"\nnames = "a.*.example"', "'a.*.example' is not a name"),
        ('[[rules]]\nname = "r"\nkey = "host"', "rules.0.key.0 is 'host'"),
        ('[[rules]]\nname = "r"\nfamily = "health"', "there is no family 'health'"),
        ('[[rules]]\nname = "r"\nevent = "lookup"\nleast_sent = 0', "a lookup has no least_sent"),
        ('[[rules]]\nname = "r"\ndistinct = "source"', "distinct is source, which is also in its key"),
        ('[[rules]]\nname = "r"\ntenants = "west"', "names the tenant 'west', which is not declared"),
        ('[[rules]]\nname = "r"\n[[rules]]\nname = "r"', "two rules have the name 'r'"),
        ('[rules]\nname = "r"', "each rule begins with [[rules]]"),
        ('[[tenants]]\nname = "west"', "as in [tenants.west]"),
        ('[tenants.west]\npaths = "."', "tenants.west.paths.0: '.' matches no log"),
        ("format_version = 2", "Upgrade fedids"),
        ("[thresholds", "is not a TOML file"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    log = write_conns(tmp_path / "conn.log", BEACON[:1])
    with pytest.raises(FedidsError, match=re.escape(message)):
        command("detect", log, "--settings", written(tmp_path, text))


def test_a_threshold_holds_until_other_settings_are_given(tmp_path):
    def sweeps(host, settings):
        tries = [Conn(n, host, outside(n), 23, state="S0") for n in range(12)]
        log = write_conns(tmp_path / f"{host}.log", tries)
        return len(detect(None, log, state=tmp_path / "state", settings=settings).incidents)

    assert sweeps("10.0.0.1", None) == 0
    assert sweeps("10.0.0.2", written(tmp_path, "thresholds.swept_hosts = 10")) == 1
    assert sweeps("10.0.0.3", None) == 1
    assert sweeps("10.0.0.4", written(tmp_path, "")) == 0


def test_a_declared_role_holds_from_the_first_flow(tmp_path):
    mail = [Conn(n * 20, host, outside(n), 25, sent=5000) for n in range(150) for host in (HOST, "10.0.1.25")]
    settings = written(tmp_path, 'roles.mail_server = ["10.0.1.0/24"]')
    incidents = detect(None, write_conns(tmp_path / "conn.log", mail), settings=settings).incidents
    assert [one.host for one in incidents] == [HOST]


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["*.agent.example", "203.0.113.0/24"])
def test_a_sites_own_list_lowers_a_finding(entry, tmp_path):
    write_conns(tmp_path / "logs/conn.log", BEACON)
    name = "eu.agent.example"
    write_lookups(tmp_path / "logs/dns.log", [(0, HOST, name, "NOERROR", SERVER)])
    (tmp_path / "ours.txt").write_text(f"# Vendors\n\n{entry}  # the backup agent\n")
    settings = written(tmp_path, 'lists.well_known_files = ["ours.txt"]')
    plain, listed = (detect(None, tmp_path / "logs", settings=one).incidents for one in (None, settings))
    assert [one.severity == "low" for one in (*plain, *listed)] == [False, True]


def test_a_database_says_whose_network_an_outside_peer_is_in(tmp_path):
    database(tmp_path / "asn.mmdb", SYSTEM | COUNTRY)
    log, settings = write_conns(tmp_path / "conn.log", BEACON), 'lists.databases = "asn.mmdb"'
    [incident] = detect(None, log, settings=written(tmp_path, settings)).incidents
    assert incident.evidence[0].network == WHOLE
    assert incident.reasons[0].endswith(f"; its network is {WHOLE}.")
    rule = f'{settings}\n[[rules]]\nname = "All"\nkey = ["source", "destination"]'
    [incident] = detect(None, log, settings=written(tmp_path, rule), home=[HOST, SERVER]).incidents
    assert (incident.evidence[0].peer, incident.evidence[0].network) == (SERVER, None)


@pytest.mark.slow
def test_a_followed_log_is_judged_by_the_settings(tmp_path):
    settings, alerts = written(tmp_path, '[[rules]]\nname = "Odd port"\nports = 4444'), tmp_path / "alerts"
    log = write_conns(tmp_path / "conn.log", BEACON[:1])
    with detecting("-", "--settings", settings, "--to", alerts, stdin=subprocess.PIPE) as process:
        process.communicate(log.read_text(), timeout=300)
    assert [alert["message"].partition(":")[0] for alert in alerts_in(alerts)] == [f"Odd port from {HOST}"]


@pytest.mark.slow
def test_calibration_counts_each_tenants_incidents(tmp_path):
    for tenant in ("east", "west"):
        (tmp_path / tenant).mkdir()
        write_log(tmp_path / tenant / "conn.log", ordinary(3), [chat(100)])
    settings = Settings(tenants={name: {"paths": name} for name in ("east", "west")})
    models = [calibrate(rule_model(), tmp_path, 1000, settings=one) for one in (None, settings)]
    assert [Calibration.of(model).incidents["botnet"] for model in models] == [1, 2]
