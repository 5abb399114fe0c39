"""One run of `fedids demo`, and the console that it tells the user to open."""

import json
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from fedids.core.errors import FedidsError
from fedids.detection.store.database import Store
from fedids.simulation.demo import prepare
from fedids.simulation.synthetic.traffic import REGIONS, SCANNER
from tests.console.command import serving

pytestmark = pytest.mark.slow

# As on a plain install, without extras and without a network.
BARE = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "uvicorn", "starlette", "nvflare", "flwr", "pandas", "onnx"]))
sys.addaudithook(lambda event, _: event == "socket.connect" and sys.exit("the demo used the network"))
from fedids.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The second in its folder: an earlier one has left `demo-run`."""
    folder = tmp_path_factory.mktemp("demo")
    (folder / "demo-run").mkdir()
    (folder / "demo-run/report.html").write_text("earlier")
    command = [sys.executable, "-c", BARE, "demo"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    text, last_line = " ".join(done.stdout.split()), done.stdout.splitlines()[-1]
    return SimpleNamespace(
        folder=folder, run=folder / "demo-run-2", text=text, command=shlex.split(last_line)
    )


@pytest.fixture(scope="module")
def address(demo):
    with serving(*demo.command, cwd=demo.folder) as printed:
        yield printed


def test_an_earlier_demo_is_left_alone(demo):
    assert [path.read_text() for path in (demo.folder / "demo-run").iterdir()] == ["earlier"]
    with pytest.raises(FedidsError, match="already exists"):
        prepare(demo.run, seed=0)


def test_it_says_that_the_traffic_is_synthetic(demo):
    assert "This traffic is synthetic" in demo.text
    assert "This traffic is synthetic" in (demo.run / "report.html").read_text()


def test_it_starts_with_a_site_alone_and_shows_what_joining_adds(demo):
    assert (
        demo.text.index("no labels and no model") < demo.text.index("Beacon: ") < demo.text.index("train one")
    )
    assert re.search(r"east web-attack not named \w+, \d+ flows west", demo.text)


def test_each_site_catches_an_attack_that_only_another_had_seen(demo):
    metrics = json.loads((demo.run / "metrics.json").read_text())
    assert metrics["setup"]["secure"]
    assert not any(entry["excluded"] or entry["void"] for entry in metrics["rounds"])
    for site, region in REGIONS.items():
        assert region.meets not in metrics["sites"][site]["families"]
        alone, joined = (metrics["models"][kind]["sites"][site]["recall"] for kind in ("local", "federated"))
        assert alone < 0.5 < 0.9 < joined
        with Store(demo.run / "sites" / site / "state") as store:
            caught = [one for one in store.incidents() if one.family == region.meets and one.count > 75]
            assert store.status().waiting == 0
        assert f"{caught[0].severity}, {caught[0].count} flows" in demo.text
        assert caught[0].id in (demo.run / "sites" / site / "alerts.jsonl").read_text()
    assert "missed" not in demo.text
    assert int(re.search(r"(\d+) false alarm", demo.text)[1]) < 10


def test_the_fourth_site_is_warned(demo):
    assert "Campaign: Brute force from one outside address at 3 sites (east, north, south)." in demo.text
    assert re.search(f"Later, at west: 3 flows .* {SCANNER} is listed", demo.text)


def test_the_printed_command_opens_a_console_with_the_campaign_even_for_a_client_without_cookies(address):
    assert urlsplit(address).hostname == "127.0.0.1"
    with httpx.Client(timeout=120, trust_env=False) as client:
        answer = client.get(address)
        while answer.is_redirect:
            client.cookies.clear()
            answer = client.get(answer.next_request.url)
    assert "Campaign: Brute force from one outside address at 3 sites" in answer.text
    assert "synthetic traffic" in answer.text
