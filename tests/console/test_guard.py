"""Without the token, from another origin or under another host name, a request shows and changes nothing."""

import socket

import pytest

from fedids.console.guard import Guard
from fedids.deployment.model_store import ModelStore
from fedids.detection.store import Store
from fedids.intelligence.allowlist import read_allowlist
from tests.console.support import ORIGIN, Visitor, incidents_in
from tests.intelligence.support import SCANNER

# In an order in which each can succeed.
CHANGES = {
    "/sites/{name}/incidents/{id}/verdict": {"mark": "false"},
    "/sites/{name}/incidents/{id}/suppress": {"days": 1, "reason": "ours"},
    "/sites/{name}/suppressions/remove": {"number": 1},
    "/sites/{name}/models/promote": {"number": 2},
    "/sites/{name}/models/rollback": {"number": 2},
    "/sites/{name}/allowlist": {"address": SCANNER},
}


def all_of(site):
    with Store(site / "state") as store:
        return (
            store.incidents(),
            store.suppressions(),
            ModelStore(site).active(),
            read_allowlist(store.folder),
        )


def routes(visitor, method):
    paths = visitor.app.openapi()["paths"]
    return {path.removeprefix(visitor.guard.root) for path in paths if method in paths[path]}


def test_every_change_needs_the_token_and_the_consoles_own_origin(site):
    visitor = Visitor(site)
    assert routes(visitor, "post") == CHANGES.keys()
    cookie, stranger = f"fedids={visitor.guard.token}", visitor.stranger()
    refused = [
        (401, {"Origin": ORIGIN}),
        (401, {"Origin": ORIGIN, "Cookie": cookie[:-1]}),
        (401, {"Origin": ORIGIN, "Cookie": "fedids="}),
        (403, {"Cookie": cookie}),
        (403, {"Cookie": cookie, "Origin": "null"}),
        (403, {"Cookie": cookie, "Origin": "http://127.0.0.1:8001"}),
        (403, {"Cookie": cookie, "Origin": "http://other.example"}),
        (403, {"Cookie": cookie, "Origin": "http://other.example:8000", "Host": "other.example:8000"}),
    ]
    for route, form in CHANGES.items():
        path = visitor.guard.root + route.format(name="north", id=incidents_in(site)[SCANNER].id)
        before = all_of(site)
        for status, headers in refused:
            assert stranger.post(path, data=form, headers=headers).status_code == status
        assert visitor.client.get(path, params=form).status_code in (404, 405)
        assert all_of(site) == before
        assert visitor.client.post(path, data=form, headers={"Origin": ORIGIN}).is_success
        assert all_of(site) != before


def test_no_page_shows_without_the_token(made):
    visitor = Visitor(made.coordinator)
    stranger, root = visitor.stranger(), visitor.guard.root
    for path in ("/", "/docs", "/openapi.json", *(root + route for route in routes(visitor, "get"))):
        for query in ("", "?token=", "?token=%C3%A9", f"?token={Guard().token}"):
            answer = stranger.get(path + query)
            assert (answer.status_code, root in answer.text) == (401, False)
    assert "Open the address that `fedids console` printed" in answer.text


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


def test_the_command_explains_a_wrong_folder_and_a_port_in_use(made, fedids, tmp_path):
    assert "`fedids demo` makes a run" in fedids("console", tmp_path, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} cannot be used" in fedids("console", made.north, "--port", port, status=2).stderr
