import json
import time
from dataclasses import replace

import pytest
from typer.main import get_command

from fedids.cli.main import app
from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.detection.store.database import Store
from tests.intelligence.support import SCANNER, incident

pytestmark = pytest.mark.slow


@pytest.fixture
def run(capsys):
    def call(*arguments):
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return call


@pytest.fixture
def north(world):
    world.now, world.centre = time.time(), world.folder / "run"
    world.see("north east")
    world.exchange()
    return world.state("north")


def test_campaigns_and_indicators_are_listed_exported_and_allowed(world, north, run, tmp_path):
    assert "flows: east 150, north 150" in run("campaigns", world.centre)
    assert json.loads(run("campaigns", world.centre, "--json"))[0]["sites"] == {"east": 150, "north": 150}
    assert SCANNER in run("indicators", "list", north)
    assert [
        one["address"] for one in json.loads(run("indicators", "list", world.state("west"), "--json"))
    ] == [SCANNER]
    assert SCANNER not in run("indicators", "export", north), "it has two witnesses"
    world.see("south")
    world.exchange()
    assert SCANNER in json.loads(run("indicators", "export", north))["objects"][-1]["pattern"]
    run("indicators", "export", north, "--format", "nftables", "--out", tmp_path / "listed.nft")
    assert f"{SCANNER} timeout" in (tmp_path / "listed.nft").read_text()

    run("indicators", "allow", north, "203.0.113.64/30", "--reason", "our auditors")
    for format in ("stix", "nftables"):
        assert SCANNER not in run("indicators", "export", north, "--format", format)


def test_incidents_are_listed_as_plain_text_and_marked(world, north, run):
    world.see("north", odd := incident("\x1b[2J", "dos"))
    assert "\x1b" not in run("incidents", "list", north)
    run("incidents", "mark", north, odd.id.upper(), "False")
    with Store(north) as store:
        assert store.incident(odd.id).verdict == "false"
    assert [
        one["host"] for one in json.loads(run("incidents", "list", north, "--verdict=open", "--json"))
    ] == [SCANNER]


def test_a_mistake_is_explained(north, run, tmp_path):
    for cause, arguments in {
        "has no coordinator.toml": ("campaigns", north),
        "neither a site's folder": ("indicators", "list", tmp_path / "absent"),
        "Choose from: stix, nftables": ("indicators", "export", north, "--format", "csv"),
        "is a folder": ("indicators", "export", north, "--out", tmp_path),
        "is not an address": ("indicators", "allow", north, "192.0.2.300"),
        "there is no severity": ("incidents", "list", north, "--severity", "grave"),
        "there is no family": ("incidents", "list", north, "--family", "worm"),
    }.items():
        with pytest.raises(FedidsError, match=cause):
            run(*arguments)


def test_hosts_are_ranked_and_the_history_names_the_author(world, north, run):
    world.see("north", worse := replace(incident("10.0.0.7", "dos", last=world.now), severity="high"))
    assert run("incidents", "hosts", north).startswith("1. 10.0.0.7  high\n")
    run("incidents", "mark", north, worse.id, "false")
    assert [host["address"] for host in json.loads(run("incidents", "hosts", north, "--json"))] == [SCANNER]
    assert local_user() in run("incidents", "history", north).splitlines()[1]


def test_a_wide_network_needs_a_yes_and_can_be_taken_off_again(north, run):
    for arguments in (("indicators", "allow", north), ("suppress", "add", north, "--reason=ours", "--host")):
        with pytest.raises(FedidsError, match=r"192\.0\.0\.0/2, a wide network.*--yes"):
            run(*arguments, "203.0.113.66/2")
        run(*arguments, "203.0.113.66/2", "--yes")
    assert SCANNER not in run("indicators", "list", north)
    run("indicators", "disallow", north, "192.0.0.0/2")
    assert SCANNER in run("indicators", "list", north)


def test_no_help_page_shows_an_escaped_bracket(run):
    def pages(command, *path):
        yield run(*path, "--help")
        for name, inner in getattr(command, "commands", {}).items():
            yield from pages(inner, *path, name)

    texts = list(pages(get_command(app)))
    assert [text for text in texts if "\\[" in text] == []
    assert "[required]" in run("incidents", "list", "--help")
