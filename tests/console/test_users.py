"""Signing in, losing the right to, and the console behind a proxy."""

import json
import time

import pytest

from fedids.cli.main import app
from fedids.core.errors import FedidsError
from fedids.deployment.users import USERS_FILE, Users
from tests.console.support import Visitor

HOSTS = "sites/north/hosts"


@pytest.fixture
def run(capsys):
    def call(*arguments):
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out.strip()

    return call


def test_the_commands_decide_at_once_who_may_use_a_running_console(state, run):
    console = Visitor(state)
    password = run("users", "add", state, "Ana", "--role", "Viewer")
    assert console.get(HOSTS).status == console.get(HOSTS, token=console.guard.token).status == 401
    stored = state / USERS_FILE
    assert (password in stored.read_text(), stored.stat().st_mode & 0o077) == (False, 0)

    ana = console.signed_in(" ANA ", password)
    assert (ana.first.status, ana.get("users").status) == (200, 403)
    run("users", "role", state, "ana", "administrator")
    assert ana.get("users").status == 200
    run("users", "revoke", state, "ana")
    assert ana.get(HOSTS).status == console.signed_in("ana", password).first.status == 401
    assert console.get(HOSTS).status == 401, "the token does not come back"
    assert "ana   revoked" in run("users", "list", state)
    assert console.signed_in("ana", run("users", "reset", state, "ana")).first.status == 200
    assert ana.get(HOSTS).status == 401


def test_a_wrong_name_and_a_wrong_password_get_one_answer(state):
    console, password = Visitor(state), Users(state).add("ana", "analyst", "test")
    pages = [console.signed_in(*wrong).first for wrong in (("ana", ""), ("ana", "é"), ("ben", password))]
    assert len({(page.status, page.text) for page in pages}) == 1
    assert "do not match" in pages[0].text


def test_a_session_ends_by_signing_out_or_after_twelve_hours(state, monkeypatch):
    console = Visitor(state)
    ana, ben = console.colleague("ana", "viewer"), console.colleague("ben")
    ana.post("sign-out")
    assert (ana.get(HOSTS).status, ben.get(HOSTS).status) == (401, 200)
    later = time.time() + 12 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert ben.get(HOSTS).status == 401


def test_an_administrator_adds_a_user_and_cannot_shut_themselves_out(state):
    console = Visitor(state)
    assert "first user" in console.post("users", do="add", name="ana", role="viewer").text
    ana = console.colleague("ana", "administrator")
    password = ana.post("users", do="add", name="ben", role="analyst").text.split("privately. ")[1].split()[0]
    assert console.signed_in("ben", password).first.status == 200
    assert password not in ana.get("users").text
    assert ana.post("users", do="revoke", name="ana").status == 409


@pytest.mark.parametrize("content", ["{", json.dumps({"version": 99})])
def test_an_unreadable_list_of_users_lets_nobody_in(state, content):
    console = Visitor(state)
    (state / USERS_FILE).write_text(content)
    assert console.get(HOSTS).status == 503


def test_a_list_of_users_of_format_1_opens(state):
    hashed = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
    ana = {"name": "ana", "role": "analyst", "password_hash": hashed, "changed": "2026-01-02T03:04:05Z"}
    (state / USERS_FILE).write_text(json.dumps({"version": 1, "users": [{**ana, "changed_by": "root"}]}))
    assert Users(state).signing_in("ana", "secret").role == "analyst"


@pytest.mark.slow
@pytest.mark.parametrize("url", ["https://IDS.example.org", "https://ids.example.org:8443/fedids/"])
def test_behind_a_proxy_links_last_and_only_its_origin_may_change_anything(state, url):
    password = Users(state).add("ana", "analyst", "test")
    console, base = Visitor(state, url), url.lower().rstrip("/")
    ana = console.signed_in("ana", password, "/sites/north/incidents?verdict=all")
    assert ana.first.url == f"{base}/sites/north/incidents?verdict=all"
    assert {page.status for page in ana.tour().values()} == {200}
    assert [cookie.secure for cookie in ana.client.cookies.jar] == [True]
    assert console.signed_in("ana", password, "//other.example").first.url.startswith(f"{base}/")

    form, cookie = (
        {"days": 1, "reason": "ours", "peer": "192.0.2.1"},
        f"fedids={ana.client.cookies['fedids']}",
    )
    for host, origin, status in (
        ("127.0.0.1:8600", console.origin, 303),
        ("ids.example.org", console.origin, 303),
        ("127.0.0.1:8600", "http://127.0.0.1:8600", 403),
        ("other.example", console.origin, 403),
    ):
        headers = {"Host": host, "Origin": origin, "Cookie": cookie}
        answer = ana.client.post(
            f"{base}/sites/north/suppressions", data=form, headers=headers, follow_redirects=False
        )
        assert answer.status_code == status


def test_a_mistake_is_explained(state, run):
    for cause, arguments in {
        "no users yet": ("console", state, "--port", 1, "--url", "https://ids.example.org"),
        "must be an https address": ("console", state, "--port", 1, "--url", "http://ids.example.org"),
        "give the --port": ("console", state, "--url", "https://ids.example.org"),
        "no role 'boss'": ("users", "add", state, "ana", "--role", "boss"),
        "cannot be a user's name": ("users", "add", state, "policy"),
        "has no user ben": ("users", "revoke", state, "ben"),
        "nothing to show": ("users", "list", state.parent),
    }.items():
        with pytest.raises(FedidsError, match=cause):
            run(*arguments)
