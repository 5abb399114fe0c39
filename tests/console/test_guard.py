"""Without the token, from another origin or under another host name, a request shows and changes nothing."""

import socket
from collections import Counter

import pytest

from fedids.console.guard import Guard
from fedids.core.authors import local_user
from fedids.deployment.models.store import ModelStore
from fedids.deployment.response import open_responder
from fedids.deployment.users import ROLES, Users
from fedids.detection.incidents.cases import Case
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store
from tests.console.support import ORIGIN, Page, Visitor, incidents_in, opt_in
from tests.intelligence.support import SCANNER

# In an order in which each can succeed, with the role that it needs.
CHANGES = {
    "/sites/{name}/response/{id}": ("analyst", {"do": "declined"}),
    "/sites/{name}/incidents/{id}/verdict": ("analyst", {"mark": "false", "seen": "open"}),
    "/sites/{name}/incidents/{id}/assign": ("analyst", {"assignee": "analyst"}),
    "/sites/{name}/incidents/{id}/comment": ("analyst", {"text": "ours"}),
    "/sites/{name}/incidents": ("analyst", {"do": "open", "chosen": "{id}:false"}),
    "/sites/{name}/cases/{id}/verdict": ("analyst", {"mark": "true", "seen": "{mark}"}),
    "/sites/{name}/incidents/{id}/suppress": ("analyst", {"days": 1, "reason": "ours"}),
    "/sites/{name}/suppressions": ("analyst", {"days": 1, "reason": "ours", "peer": "192.0.2.1"}),
    "/sites/{name}/suppressions/remove": ("analyst", {"number": 1}),
    "/sites/{name}/published": ("analyst", {"subject": SCANNER, "reason": "a scanner", "confirmed": True}),
    "/sites/{name}/published/withdraw": ("analyst", {"subject": SCANNER}),
    "/sites/{name}/models/promote": ("administrator", {"number": 2}),
    "/sites/{name}/models/rollback": ("administrator", {"number": 1}),
    "/sites/{name}/allowlist": ("administrator", {"address": SCANNER}),
    "/sites/{name}/allowlist/remove": ("administrator", {"address": SCANNER}),
    "/users": ("administrator", {"do": "revoke", "name": "viewer"}),
}


def changes_in(site):
    """The author of every change that has been made."""
    with open_responder(site / "state") as responder:
        events = [event for action in responder.actions() for event in action.history]
        changes = [*events, *Triage(responder.incidents).history(), *ModelStore(site).history()]
    authors = [change.author for change in changes] + [user.changed_by for user in Users(site).all().values()]
    return Counter(author for author in authors if author != "fedids")


def routes(visitor, method):
    paths = visitor.app.openapi()["paths"]
    return {path.removeprefix(visitor.guard.root) for path in paths if method in paths[path]}


@pytest.mark.slow
def test_every_change_needs_a_session_the_consoles_own_origin_and_a_role_and_records_its_author(site):
    opt_in(site)
    console = Visitor(site)
    people = {role: console.colleague(role, role) for role in ROLES}
    assert routes(console, "post") == CHANGES.keys()
    cookie, stranger = f"fedids={people['administrator'].client.cookies['fedids']}", console.stranger()
    refused = [
        (401, {"Origin": ORIGIN}),
        (401, {"Origin": ORIGIN, "Cookie": cookie[:-1]}),
        (401, {"Origin": ORIGIN, "Cookie": "fedids="}),
        (401, {"Origin": ORIGIN, "Cookie": f"fedids={console.guard.token}"}),
        (403, {"Cookie": cookie}),
        (403, {"Cookie": cookie, "Origin": "null"}),
        (403, {"Cookie": cookie, "Origin": "http://127.0.0.1:8001"}),
        (403, {"Cookie": cookie, "Origin": "http://other.example"}),
        (403, {"Cookie": cookie, "Origin": "http://other.example:8000", "Host": "other.example:8000"}),
    ]
    with open_responder(site / "state") as responder:
        assert responder.refresh() is None
        action, incident = responder.actions()[0].id, incidents_in(site)[SCANNER].id
    for route, (role, form) in CHANGES.items():
        with Store(site / "state") as store:
            case = Case(store, store.incident(incident).case)
            form = {key: str(value).format(id=incident, mark=case.mark) for key, value in form.items()}
        id = action if "response" in route else case.id if "cases" in route else incident
        path, before = route.format(name="north", id=id)[1:], changes_in(site)
        for status, headers in refused:
            assert (
                stranger.post(f"{console.guard.root}/{path}", data=form, headers=headers).status_code
                == status
            )
        assert people[ROLES[ROLES.index(role) - 1]].post(path, **form).status == 403
        people[role].get(path, **form)
        assert changes_in(site) == before
        assert people[role].post(path, **form).status == 200
        assert changes_in(site) - before == {role: 1}, route


def test_without_users_a_change_needs_the_token(site):
    visitor = Visitor(site)
    path, headers = f"{visitor.guard.root}/sites/north/models/promote", {"Origin": ORIGIN}
    assert visitor.stranger().post(path, data={"number": 2}, headers=headers).status_code == 401
    assert visitor.post("sites/north/models/promote", number=2).status == 200
    assert changes_in(site) == {local_user(): 1}


def test_a_huge_form_is_refused(site):
    assert Visitor(site).post("sites/north/allowlist", address="1" * 200_000).status == 413


@pytest.mark.slow
def test_no_page_shows_without_the_token(made):
    visitor = Visitor(made.coordinator)
    stranger, root = visitor.stranger(), visitor.guard.root
    for path in ("/", "/docs", "/openapi.json", *(root + route for route in routes(visitor, "get"))):
        for query in ("", "?token=", "?token=%C3%A9", f"?token={Guard(made.coordinator).token}"):
            answer = stranger.get(path + query)
            assert (answer.status_code, root in answer.text) == (401, False)
    assert "Open the address that fedids console printed" in Page(answer).text
    assert {"style", "h1"} <= {*Page(answer).tags}


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("127.0.0.1", 200), ("other.example", 403), ("localhost.example:8000", 403)],
)
def test_only_loopback_names_are_answered_even_with_the_token(made, host, status):
    visitor = Visitor(made.north)
    address = f"{visitor.guard.root}/sites/north/incidents?token={visitor.guard.token}"
    assert visitor.stranger().get(address, headers={"Host": host}).status_code == status


def test_the_cookie_is_out_of_reach_of_scripts_and_of_other_local_servers(made):
    visitor = Visitor(made.north)
    answer = visitor.stranger().get(visitor.guard.entrance, follow_redirects=False)
    assert {"HttpOnly", f"Path={visitor.guard.root}", "SameSite=strict"} <= {
        *answer.headers["set-cookie"].split("; ")
    }
    assert "frame-ancestors 'none'" in answer.headers["content-security-policy"]


@pytest.mark.slow
def test_the_command_explains_a_wrong_folder_and_a_port_in_use(made, fedids, tmp_path):
    assert "`fedids demo` makes a run" in fedids("console", tmp_path, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} cannot be used" in fedids("console", made.north, "--port", port, status=2).stderr
