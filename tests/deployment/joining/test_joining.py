"""Setting a federation up and changing its members, with nothing running."""

import json
import shutil
import stat
from datetime import timedelta

import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.folders import init
from fedids.deployment.joining import certificates, membership
from fedids.deployment.joining.by_files import accept_welcome, request_to_join
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.running.parties import DeployedParty
from fedids.deployment.running.status import read_status
from tests.deployment.checks import edit

KEEPERS, SITES = ("core", "edge", "cable"), ("north", "east", "south")
FEDERATION = f"""
address = "127.0.0.1:8002"
keepers = {list(KEEPERS)}
sites = {list(SITES)}
epsilon = "off"
"""


def set_up(folder, text=FEDERATION):
    folder.mkdir(exist_ok=True)
    (folder / "federation.toml").write_text(text)
    for made in init(folder / "federation.toml", folder):
        if (made / "site.toml").exists():
            edit(made / "site.toml", ("# epsilon =", "epsilon ="))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    set_up(folder)
    requests = [request_to_join(folder / name) for name in (*KEEPERS, *SITES)]
    for welcome in membership.enrol(folder / "coordinator", requests):
        accept_welcome(folder / welcome.stem, welcome)
    set_up(folder, FEDERATION.replace("'south'", "'south', 'west'"))
    request_to_join(folder / "west")
    return folder


@pytest.fixture
def home(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def approvals_of_west(home):
    return [membership.approve_enrolment(home / keeper, home / "west/west.request")[1] for keeper in KEEPERS]


def test_init_makes_no_keys_but_the_coordinators(tmp_path):
    set_up(tmp_path)
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.key")} == {"coordinator"}


@pytest.mark.slow
def test_init_makes_no_second_folder_for_a_member_that_took_its_own_away(home):
    for name in ("north", "core", "west"):
        shutil.rmtree(home / name)
    assert init(home / "federation.toml", home) == [home / "west"]


def test_keys_are_their_owners_alone_and_are_in_nothing_that_is_sent(home):
    keys = list(home.rglob("*.key"))
    assert len(keys) == 3 + 2 * 7
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    sent = b"".join(path.read_bytes() for path in (*home.rglob("*.request"), *home.rglob("*.welcome")))
    assert b"PRIVATE" not in sent
    assert json.loads((home / "north/identity.key").read_text())["secret"].encode() not in sent


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('epsilon = "off"', "", "epsilon has no default"),
        ('"off"', "false", 'write a number without quotes, or "off"'),
        ('"off"', '"off"\n[training]\nepsilon = 3', "write epsilon at the top"),
        ('"off"', '"off"\nround = 3', "there is no setting round"),
        ('"off"', '"off"\nformat_version = 2', "Upgrade fedids"),
        ('"off"', "3\n[schedule]\ntolerance = 0.1", "sites withhold under differential privacy"),
        (":8002", "", "a host name or IPv4 address and a port"),
        ("'north', ", "", "a round needs 3 sites"),
        ("'north'", "'Core'", "two parties are named core"),
        ("'north'", "'../north'", "cannot be a name"),
        ("'north'", "'server'", "is taken"),
        ("address =", "address", "is not a TOML file"),
    ],
)
def test_a_mistake_in_the_federations_file_is_named(tmp_path, old, new, complaint):
    with pytest.raises(FedidsError, match=complaint):
        set_up(tmp_path, FEDERATION.replace(old, new))
    assert not (tmp_path / "coordinator").exists()


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    set_up(tmp_path, "\ufeff" + FEDERATION.replace("\n", "\r\n").replace("off", "Off"))
    assert 'epsilon = "off"' in (tmp_path / "north/site.toml").read_text()


def test_a_sites_operator_must_choose_its_epsilon(home):
    edit(home / "west/site.toml", ("epsilon =", "# epsilon ="))
    with pytest.raises(FedidsError, match="epsilon has no default"):
        request_to_join(home / "west")


def test_founding_takes_every_partys_request(home):
    (home / "coordinator/charter.json").unlink()
    requests = [home / name / f"{name}.request" for name in (*KEEPERS, "north", "east", "west")]
    with pytest.raises(FedidsError, match="site south is missing, site west is not in it"):
        membership.enrol(home / "coordinator", requests)


def test_a_request_with_another_tls_key_is_refused(home):
    request = json.loads((home / "north/north.request").read_text())
    request["certificate_request"] = json.loads((home / "west/west.request").read_text())[
        "certificate_request"
    ]
    (home / "changed.request").write_text(json.dumps(request))
    with pytest.raises(FedidsError, match="was changed on its way"):
        membership.enrol(home / "coordinator", [home / "changed.request"])


def test_enrolment_takes_a_quorum_of_keepers(home):
    centre, request, approvals = home / "coordinator", home / "west/west.request", approvals_of_west(home)
    with pytest.raises(FedidsError, match="approval of 3 keepers, and has 2"):
        membership.enrol(centre, [request], [*approvals[:2], approvals[0]])
    assert not (centre / "welcomes/west.welcome").exists()
    accept_welcome(home / "west", *membership.enrol(centre, [request], approvals))
    assert genesis_of(home / "west") == genesis_of(centre)
    assert "west" in membership.members_of(centre).chain.members.sites


def test_a_revoked_name_does_not_return(home):
    centre = home / "coordinator"
    approvals = [membership.approve_revocation(home / keeper, "north")[1] for keeper in KEEPERS]
    with pytest.raises(FedidsError, match="and has 0"):
        membership.revoke(centre, "east", approvals)
    membership.revoke(centre, "north", approvals)
    with pytest.raises(FedidsError, match="north was revoked"):
        membership.enrol(centre, [home / "north/north.request"])


def test_a_site_refuses_keepers_that_its_own_file_does_not_name(home):
    core = genesis_of(home / "north").charter.keepers_by_name["core"].fingerprint
    edit(home / "north/site.toml", (core, "0" * 64))
    with pytest.raises(FedidsError, match="they differ in core"):
        accept_welcome(home / "north", home / "coordinator/welcomes/north.welcome")
    with pytest.raises(FedidsError, match="they differ in core"):
        DeployedParty(home / "north")


def test_another_partys_welcome_is_refused(home):
    with pytest.raises(FedidsError, match="not for the key in"):
        accept_welcome(home / "north", home / "coordinator/welcomes/east.welcome")


def test_a_certificate_is_warned_of_before_it_ends_and_is_renewed_without_approvals(home):
    north, centre = home / "north", home / "coordinator"
    assert read_status(north).warnings == ()
    for lifetime, warning in ((timedelta(days=59), "expires on"), (timedelta(hours=-1), "expired on")):
        request = certificates.signing_request(north, "north")
        certificates.install(north, certificates.issue(centre, "north", request, lifetime))
        assert warning in read_status(north).warnings[0]
    accept_welcome(north, *membership.enrol(centre, [request_to_join(north)]))
    assert read_status(north).warnings == ()
    assert membership.pending_changes(centre) == []


@pytest.mark.slow
def test_one_process_runs_a_folder(home):
    running = DeployedParty(home / "core")
    assert read_status(home / "core").running
    with pytest.raises(FedidsError, match="another process is running"):
        DeployedParty(home / "core")
    running.status_writer.close()
    assert not read_status(home / "core").running
