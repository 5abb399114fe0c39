"""Deciding on actions in the console, and finding those decisions in the history."""

import json
import re
from datetime import timedelta

import pytest

from fedids.cli.main import app
from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.deployment.response import open_responder
from fedids.detection.store.database import Store
from tests.console.support import HOSTILE, Visitor
from tests.detection.conftest import model  # noqa: F401
from tests.outputs.made_up import incident
from tests.outputs.response.test_decisions import SITE_TOML

pytestmark = pytest.mark.slow

AT, GUESSER = "sites/north", "203.0.113.13"
FIRST, SECOND = (incident(GUESSER, f"10.0.0.{n}", "brute-force") for n in (1, 2))


@pytest.fixture
def state(tmp_path):
    return with_a_proposal(tmp_path / "north")


def with_a_proposal(state):
    with Store(state, create=True) as store, open_responder(state) as responder:
        store.save(FIRST)
        store.save(SECOND)
        responder.refresh()
    return state


def block_in(state):
    with open_responder(state) as responder:
        return responder.actions()[0]


def test_the_pages_show_every_ground_and_why_a_block_outlives_a_false_verdict(state):
    ana = Visitor(state).colleague("ana")
    ana.post(f"{AT}/response/{block_in(state).id}", do="approved")
    page = ana.post(f"{AT}/incidents/{FIRST.id}/verdict", mark="false", seen="open")
    assert "marked false, but the action still has other grounds" in page.text
    page = ana.get(f"{AT}/response", state="active")
    assert "No longer a ground, since its incident was marked false" in page.text
    assert all(any(link.endswith(one.id) for link in page.links) for one in (FIRST, SECOND))


def test_after_false_undo_and_true_the_block_can_be_approved_again(state):
    ana = Visitor(state).colleague("ana")
    ana.post(f"{AT}/response/{block_in(state).id}", do="approved")
    ana.post(f"{AT}/incidents/{SECOND.id}/verdict", mark="false", seen="open")
    marks = (("false", "open"), ("open", "false"), ("true", "open"))
    pages = [ana.post(f"{AT}/incidents/{FIRST.id}/verdict", mark=mark, seen=seen) for mark, seen in marks]
    assert ['value="approved"' in page.html for page in pages] == [False, True, True]


def test_a_second_approval_sets_its_authors_length_and_nobody_elses(state):
    console, at = Visitor(state), f"{AT}/response/{block_in(state).id}"
    ana, ben = console.colleague("ana"), console.colleague("ben")

    def after(person, **form):
        text, block = person.post(at, **form).text, block_in(state)
        assert f"until {block.expires:%Y-%m-%d %H:%M} UTC." in text
        return round((block.expires - block.history[-1].time) / timedelta(hours=1)), "Nothing was" in text

    assert after(ana, do="approved", hours=1) == (1, False)
    assert after(ana, do="approved", hours=168) == (168, False)
    assert after(ben, do="approved", hours=1) == (168, True)
    assert after(ben, do="changed", hours=24) == (24, False)


def test_the_history_merges_verdicts_decisions_and_promotions(tmp_path, model, capsys):  # noqa: F811
    state, models = with_a_proposal((site := tmp_path / "north") / "state"), ModelStore(site)
    (site / "site.toml").write_text(SITE_TOML.read_text().replace("ops.example.net", "127.0.0.1"))
    ana = Visitor(site).colleague("ana")
    ana.post(f"{AT}/response/{block_in(state).id}", do="approved", reason=HOSTILE)
    ana.post(f"{AT}/incidents/{FIRST.id}/verdict", mark="true", seen="open")
    models.add(model, 1, Comparison(candidate=Figures()))
    models.promote(author="ben")
    ana.post(f"{AT}/response/{block_in(state).id}", do="undone")
    with Store(state) as store:
        store.save(incident("203.0.113.14", "10.0.0.1", "brute-force"))
    ana.get(f"{AT}/response")
    ana.post(f"{AT}/response/{block_in(state).id}", do="declined")

    page = ana.get(f"{AT}/history")
    lines = [
        "ana declined the block of 203.0.113.14",
        f"ana undid the block of {GUESSER}",
        "ben promoted model 1",
        "ana marked it a true attack",
        f"ana approved the block of {GUESSER} : {HOSTILE}",
    ]
    assert re.search(".*".join(map(re.escape, lines)), page.text)
    assert "img" not in page.tags
    (site / "site.toml").unlink()  # the sites of a simulation have none
    for folder in (site, state):
        app(["incidents", "history", str(folder), "--json", "--limit", "4"], standalone_mode=False)
        events = [one["event"] for one in json.loads(capsys.readouterr().out)]
        assert events == ["declined", "undone", "promoted", "true"]
