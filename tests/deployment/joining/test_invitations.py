"""Joining by invitation, against a real coordinator under `fedids up`. The tests share it, in order."""

import http.client
import io
import json
import os
import shutil
import signal
import stat
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.cli.deployment.invitations import approve_applicants, join_by_invitation, site_choices
from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.deployment.folders import SiteChoices, party_settings
from fedids.deployment.joining import applying, certificates, membership
from fedids.deployment.joining.applying import Joiner, applicants, approve_applicant, renew_if_due
from fedids.deployment.joining.by_files import make_request
from fedids.deployment.joining.enrolment import Genesis, Reply, genesis_of
from fedids.deployment.joining.invitations import init_organisations, invite, read_invitation, records_of
from fedids.deployment.joining.registrar import Registrar
from fedids.deployment.running.services import services_of
from fedids.deployment.running.status import read_status
from fedids.deployment.settings import Organisation
from fedids.federation.transports.flare.posts import Post, post, post_as
from fedids.ledger.charter import Charter
from fedids.secagg.identity import Identity
from harness.cluster import FEDIDS
from harness.processes import Processes, free_port
from tests.command import command
from tests.deployment.checks import edit

pytestmark = pytest.mark.slow

FEDERATION = """
address = "127.0.0.1:{port}"
epsilon = "off"
console.enabled = false
rules.secure = false
[organisations]
acme = {{ coordinator = true, keeper = "core" }}
birch = {{ keeper = "edge", site = "east" }}
cedar = {{ keeper = "cable" }}
"""
FOUNDERS, KEEPERS = ("acme", "birch", "cedar"), ("acme/core", "birch/edge", "cedar/cable")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("organisations")
    (folder / "federation.toml").write_text(FEDERATION.format(port=free_port()))
    init_organisations(folder / "federation.toml", folder)
    (folder / "logs").mkdir()
    return folder


@pytest.fixture(scope="module")
def acme(home):
    with Processes(home / "output") as processes:
        processes.start("acme", [*FEDIDS, "up", home / "acme"])
        processes.wait_for("it listens", lambda: "listening on" in processes.log("acme"))
        yield processes


@pytest.fixture
def centre(home, acme):
    return home / "acme/coordinator"


def joiner(home, name, folder=None):
    invitation = read_invitation(home / f"{name}.invitation")
    choices = SiteChoices((str(home / "logs"),), None) if invitation.holds.site else None
    return Joiner(invitation, folder or home / name, choices)


def children_of(acme):
    return {child.cmdline()[-2]: child for child in psutil.Process(acme.running["acme"].pid).children()}


def shorten(centre, folder):
    """Gives the party a certificate that is due for renewal."""
    name, request = folder.name, certificates.signing_request(folder, folder.name)
    certificates.install(folder, certificates.issue(centre, name, request, timedelta(days=364)))
    assert certificates.is_due(folder)


def test_an_invitation_is_private_and_the_coordinator_keeps_no_copy_of_its_secret(home):
    secret = json.loads((home / "birch.invitation").read_text())["secret"].encode()
    assert stat.S_IMODE((home / "birch.invitation").stat().st_mode) == 0o600
    assert not any(secret in path.read_bytes() for path in (home / "acme").rglob("*") if path.is_file())
    assert init_organisations(home / "federation.toml", home)[1] == []


def test_a_file_corrected_before_the_founding_invites_anew_those_that_it_concerns(tmp_path):
    file = tmp_path / "federation.toml"
    file.write_text(FEDERATION.format(port=8002))
    centre, _ = init_organisations(file, tmp_path)
    edit(file, ('"cable"', '"fibre"'))
    assert init_organisations(file, tmp_path)[1] == [tmp_path / "cedar.invitation"]
    assert "fibre" in Registrar(centre).missing_founders()
    edit(file, ("8002", "8003"))
    assert [read_invitation(path).address.port for path in init_organisations(file, tmp_path)[1]] == [
        8003
    ] * 3


def test_a_region_joins_as_a_site_without_logs_detector_or_console(tmp_path):
    file = tmp_path / "federation.toml"
    file.write_text(FEDERATION.format(port=8002))
    edit(file, ("secure = false", "regions = true"), ('"cable"', '"cable", site = "south"'))
    init_organisations(file, tmp_path)
    uplink_folder, _ = Joiner(read_invitation(tmp_path / "birch.invitation"), tmp_path / "birch").folders
    (uplink_folder / "charter.json").touch()
    assert [service.name for service in services_of(tmp_path / "birch")] == ["site east"]


@pytest.mark.parametrize(
    ("logs", "epsilon", "complaint"),
    [
        (None, None, "add: --logs PATH --epsilon off"),
        ("logs", None, "needs both"),
        ("logs", "nan", "Give a number above 0, or off"),
        ("logs", "3", "would sit every training out"),
        ("lgos", "OFF", "nothing matches"),
    ],
)
def test_a_sites_operator_chooses_its_logs_and_epsilon_before_anything_is_made(
    home, logs, epsilon, complaint
):
    with pytest.raises(FedidsError, match=complaint):
        join_by_invitation(
            home / "birch.invitation",
            home / "birch",
            site_choices(logs and [home / logs], epsilon, None),
            None,
        )
    assert not (home / "birch").exists()


def test_an_invitation_reaches_neither_flare_nor_what_is_for_members(home, centre):
    invited = joiner(home, "cedar")
    address, context = invited.invitation.address, invited._context
    connection = http.client.HTTPSConnection(address.host, address.port, context=context)
    key = {"Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==", "Sec-WebSocket-Version": "13"}
    connection.request("GET", "/f3", headers={"Upgrade": "websocket", "Connection": "Upgrade", **key})
    assert connection.getresponse().status == 403
    connection.close()
    for topic, body, complaint in (
        ("applicants", b"", "is not a keeper"),
        ("renew", invited.application.requests[0].to_bytes(), "is not a member"),
        ("join", joiner(home, "acme").application.to_bytes(), "this invitation is for keeper cable"),
        ("join", bytes(70_000), "too large"),
    ):
        with pytest.raises(Refused, match=complaint):
            post(address, context, topic, body)


def test_an_invitation_talks_only_to_its_own_coordinator(home, centre, tmp_path):
    root = certificates.create_authority(tmp_path, "another").decode()
    invitation = read_invitation(home / "cedar.invitation").model_copy(update={"root": root})
    elsewhere = joiner(home, "cedar")
    elsewhere._context = applying._tls_context(invitation)
    with pytest.raises(FedidsError, match="not valid for this federation"):
        elsewhere.wait(print)


def test_an_expired_invitation_is_refused(home, centre):
    invite(centre, "cedar", home, days=-0.01)
    with pytest.raises(Refused, match="this invitation expired"):
        joiner(home, "cedar").ask()


def test_an_invitation_works_once_and_a_new_one_cancels_it(home, centre, tmp_path):
    invite(centre, "cedar", home)
    first = joiner(home, "cedar", tmp_path)
    assert first.ask().waiting == first.ask().waiting == "core, edge, east to join"
    with pytest.raises(Refused, match="used already, with other keys"):
        joiner(home, "cedar").ask()
    invite(centre, "cedar", home)
    with pytest.raises(Refused, match="a newer one has replaced it"):
        first.ask()
    assert "cable" in joiner(home, "acme").ask().waiting


def test_nobody_joins_until_a_person_has_confirmed_the_fingerprint(home, centre, acme, monkeypatch, capsys):
    assert joiner(home, "birch").ask().waiting == "cable to join"
    for typed, told in (("", None), ("no\n", None), ("yes\n", "0" * 64)):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(FedidsError, match="is not confirmed"):
            join_by_invitation(home / "cedar.invitation", home / "cedar", None, told)
    assert not (home / "cedar/cable/charter.json").exists()
    assert f"{genesis_of(centre).charter.id}  the federation" in capsys.readouterr().out
    acme.wait_for(
        "the ledger is open", lambda: read_status(centre).activity == "waiting for cable, core, edge"
    )


@pytest.mark.parametrize(
    ("swapped", "complaint"),
    [
        ("coordinator", "another coordinator than the invitation"),
        ("edge", "does not list this keeper's keys"),
        ("east", "other keys under this site's name"),
        ("cable", "is not confirmed"),
    ],
)
def test_a_charter_with_any_partys_keys_swapped_is_noticed(home, centre, monkeypatch, swapped, complaint):
    true, welcomes = genesis_of(centre), joiner(home, "birch").ask().welcomes
    charter = true.charter
    parties = (charter.coordinator, *charter.keepers, *true.founders)
    head, *keepers, site = (Identity(p.name, bytes(32)).public if p.name == swapped else p for p in parties)
    false = Genesis(charter=Charter.draw_up(head, keepers, [site], charter.rules), founders=(site,))
    reply = Reply(welcomes=tuple(welcome.model_copy(update={"genesis": false}) for welcome in welcomes))
    monkeypatch.setattr(applying, "post", lambda *_: reply.to_bytes())
    with pytest.raises(FedidsError, match=complaint):
        join_by_invitation(home / "birch.invitation", home / "birch", None, charter.id)
    assert list(home.glob("birch/*/charter.json")) == []


def test_a_party_that_joins_is_started_by_the_running_supervisor(home, centre, acme, monkeypatch):
    assert list(children_of(acme)) == ["coordinator"]
    charter = genesis_of(centre).charter
    monkeypatch.setattr("sys.stdin", io.StringIO("Yes\n"))
    for name, told in zip(FOUNDERS, (None, charter.id, " ".join(charter.id.upper())), strict=True):
        join_by_invitation(home / f"{name}.invitation", home / name, None, told)
    shorten(centre, home / "acme/core")
    assert party_settings(home / "birch/east").keepers == {k.name: k.fingerprint for k in charter.keepers}
    acme.wait_for("the keeper connects", lambda: "core" in read_status(centre).connected)


def test_a_running_party_renews_its_certificate_by_itself(home, acme):
    acme.wait_for("it renews", lambda: "keeper core: renewed its certificate" in acme.log("acme"))
    assert not renew_if_due(home / "acme/core")


def test_no_private_key_of_a_member_is_at_the_coordinator(home, centre):
    stored = b"".join(path.read_bytes() for path in centre.rglob("*") if path.is_file())
    east = home / "birch/east"
    assert json.loads((east / "identity.key").read_text())["secret"].encode() not in stored
    assert (east / "tls/private.key").read_bytes().splitlines()[-3] not in stored


def test_a_revoked_party_is_not_renewed_from_the_moment_it_is_revoked(home, centre):
    east, edge = home / "birch/east", home / "birch/edge"
    shorten(centre, east)
    with pytest.raises(Refused, match="east is not a member with these keys"):
        post_as(
            certificates.credentials_of(east),
            party_settings(east).address,
            "renew",
            make_request(edge).to_bytes(),
        )
    assert renew_if_due(east)
    shorten(centre, east)
    approvals = [membership.approve_revocation(home / keeper, "east")[1] for keeper in KEEPERS]
    assert "still holds the keeper edge" in command("federation", "revoke", home / "acme", *approvals)
    with pytest.raises(Refused, match="east is not a member"):
        renew_if_due(east)
    with pytest.raises(Refused, match="east was revoked"):
        joiner(home, "birch").ask()
    with pytest.raises(FedidsError, match="east was revoked"):
        invite(centre, "birch", home)


def test_an_organisation_is_not_invited_to_hold_a_second_keeper(home, centre, tmp_path):
    copy = shutil.copytree(centre, tmp_path / "coordinator")
    for holds in (Organisation(keeper="radio"), Organisation(site="coast")):
        with pytest.raises(FedidsError, match="holds the keeper cable, and with a second one it could read"):
            invite(copy, "cedar", tmp_path, Organisation(keeper="radio"))
        invite(copy, "cedar", tmp_path, holds, replacing=holds.keeper and "cable")
    with pytest.raises(FedidsError, match="holds the keeper cable"):
        invite(copy, "cedar", tmp_path, Organisation(keeper="radio"))


def test_an_invitation_that_was_cancelled_after_a_backup_stays_so_after_the_restore(home, centre, tmp_path):
    copy = shutil.copytree(centre, tmp_path / "coordinator")
    invite(copy, "elm", tmp_path, Organisation(keeper="radio"))
    elm, serial = joiner(tmp_path, "elm"), int(records_of(copy)["elm"].serial)
    asking = Post("invited:elm", serial, "join", elm.application.to_bytes())
    command("backup", copy, tmp_path / "backup.tar.gz")
    assert Reply.from_bytes(Registrar(copy).answer(asking)).waiting
    said = command("restore", tmp_path / "backup.tar.gz", tmp_path / "back")
    assert "The invitations of elm are cancelled" in said
    with pytest.raises(Refused, match="withdrawn"):
        Registrar(tmp_path / "back").answer(asking)
    assert read_invitation(invite(tmp_path / "back", "elm", tmp_path)).holds.keeper == "radio"


def test_a_later_member_takes_a_quorum_of_keepers_who_compared_its_fingerprint(home, centre, capsys):
    invite(centre, "delta", home, Organisation(site="west", keeper="fibre"), replacing="cable")
    delta = joiner(home, "delta")
    assert delta.ask().waiting == "the approval of 3 keepers, of which it has 0"
    # It was used in time, so it need not be answered in time.
    expired = records_of(centre)["delta"].model_copy(update={"expires": datetime.now(UTC)})
    expired.write(centre / "invitations/delta.json")
    core, fingerprint = home / KEEPERS[0], delta.application.fingerprint
    with pytest.raises(FedidsError, match="nothing was approved"):
        approve_applicants(core, "cable", "0" * 64)
    with pytest.raises(FedidsError, match="approve it with --replace cable"):
        approve_applicants(core, None, fingerprint)
    assert "any two can read every site's update" in capsys.readouterr().err
    (applicant,) = applicants(core)
    for keeper in (KEEPERS[0], *KEEPERS[:2]):
        approve_applicant(home / keeper, applicant, "cable")
    assert applicants(core) == ()
    assert delta.ask().waiting.endswith("of which it has 2")
    assert "west" not in membership.members_of(centre).names
    approve_applicants(home / KEEPERS[2], "cable", fingerprint)
    delta.accept(delta.ask().welcomes)
    assert membership.members_of(centre).names == {"core", "edge", "fibre", "west"}
    assert genesis_of(home / "delta/fibre") == genesis_of(centre)
    shorten(centre, home / "cedar/cable")
    with pytest.raises(Refused, match="cable is not a member"):
        renew_if_due(home / "cedar/cable")


def test_a_member_whose_certificate_ended_returns_with_a_new_invitation_and_no_approval(home, centre):
    west = home / "delta/west"
    ended = certificates.issue(
        centre, "west", certificates.signing_request(west, "west"), timedelta(hours=-1)
    )
    certificates.install(west, ended)
    assert "ask for a new invitation" in read_status(west).warnings[0]
    join_by_invitation(invite(centre, "delta", home, Organisation(site="west")), west, None, None)
    assert read_status(west).warnings == ()


@pytest.mark.parametrize(
    ("name", "holds", "replacing", "complaint"),
    [
        ("elm", None, None, "was never invited"),
        ("../elm", {"site": "coast"}, None, "cannot be a name"),
        ("elm", {"site": "West"}, None, "delta was invited with the name west"),
        ("elm", {"site": "coast"}, "core", "--replace is for a keeper"),
        ("elm", {"keeper": "radio"}, "west", "west is not a keeper"),
    ],
)
def test_a_mistake_in_an_invitation_is_named(home, centre, name, holds, replacing, complaint):
    with pytest.raises(FedidsError, match=complaint):
        invite(centre, name, home, holds and Organisation(**holds), replacing)


def test_a_changed_application_is_refused_or_is_the_same(home, centre):
    body, registrar = joiner(home, "acme").application.to_bytes(), Registrar(centre)
    serial = int(records_of(centre)["acme"].serial)

    @given(st.integers(0, len(body) - 1), st.binary(max_size=3))
    def check(at, put):
        changed = body[:at] + put + body[at + 1 :]
        try:
            reply = Reply.from_bytes(registrar.answer(Post("invited:acme", serial, "join", changed)))
        except Refused:
            return
        certificates.install(home / "acme/core", reply.welcomes[0].certificate.encode())

    check()


def test_a_mistake_in_a_file_stops_nothing_and_sigterm_stops_everything(home, acme):
    children = children_of(acme)
    edit(home / "acme/core/keeper.toml", ("name =", "nmae ="))
    acme.wait_for("it complains", lambda: "nothing changes until this is repaired" in acme.log("acme"))
    assert children_of(acme) == children
    os.kill(acme.running["acme"].pid, signal.SIGTERM)
    assert acme.running["acme"].wait(60) == 0
    assert [name for name, child in children.items() if child.is_running()] == []
    assert "Traceback" not in acme.log("acme")
    assert "not running" in command("federation", "status", home / "acme", status=1)
