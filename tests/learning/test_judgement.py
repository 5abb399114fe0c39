"""A site's judgement of models that were really trained, some on falsified synthetic rows."""

from functools import cache

import polars as pl
import pytest

from fedids.learning.judgement import Judge
from fedids.learning.plan.site_data import SiteData
from tests.learning.tables import prepare, table, trained

ALL = ("benign", "benign", "dos", "scan")
LIES = {
    "honest": {},
    "no dos": {"dos": "benign"},
    "no scan": {"scan": "benign"},
    "no attack": {"dos": "benign", "scan": "benign"},
    "all dos": {"benign": "dos"},
    "swapped": {"dos": "scan", "scan": "dos"},
}


@cache
def weights(lie):
    rows = table(ALL, 900, 7).with_columns(pl.col("label").replace(LIES[lie]))
    return trained({"teacher": rows})[2].weights


def judge(rows=None, last=None, sites=4):
    tables = {f"s{n}": table(ALL, 900, n) for n in range(sites)}
    tables["s0"] = tables["s0"] if rows is None else rows
    _, plan, _ = prepare(tables, 3, rounds=30)
    return Judge(plan, SiteData("s0", tables["s0"], 0), last and plan.model(weights(last)))


def candidates(*lies):
    return dict(enumerate(map(weights, lies), 1))


@pytest.mark.parametrize(
    ("lie", "objection"),
    [
        ("honest", ""),
        ("no scan", "it misses far more scan flows than a model trained here alone"),
        ("all dos", "it raises more false alarms than a model trained here alone"),
        ("swapped", "it misses or misnames more attacks than a model trained here alone"),
    ],
)
def test_a_site_objects_to_misses_false_alarms_and_wrong_families(lie, objection):
    assert judge().of_model(weights(lie)).objection == objection


def test_a_rare_family_counts_although_it_hardly_moves_the_accuracy():
    rows = pl.concat([table(("benign", "benign", "dos"), 20_000), table(("scan",), 120)])
    assert "misses far more scan" in judge(rows, "honest").of_model(weights("no scan")).objection


def test_a_site_cannot_object_to_the_loss_of_a_family_that_it_lacks():
    assert not judge(table(("benign", "dos"), 900)).of_model(weights("no scan")).objection


def test_the_last_shared_model_is_a_standard_too():
    objection = judge(last="honest").of_model(weights("no dos")).objection
    assert objection == "it misses far more dos flows than the last shared model"


@pytest.mark.parametrize(("guessed", "objects"), [(True, False), (False, True)])
def test_a_bot_that_the_behaviours_missed_is_no_false_alarm(guessed, objects):
    """One host of twenty has attacks that are labelled benign. Labels that a person gave are believed."""
    rows = table(("benign", "dos"), 900).with_columns(src_ip=pl.format("10.0.0.{}", pl.int_range(900) % 19))
    bot = table(("scan",), 200).with_columns(label=pl.lit("benign"), src_ip=pl.lit("10.0.0.99"))
    rows = pl.concat([rows, bot]).with_columns(model_labelled=guessed)
    assert bool(judge(rows).of_model(weights("honest")).objection) == objects


def test_a_site_refuses_the_noisy_candidate_and_admits_one_that_only_misses():
    said = judge().of_candidates(candidates("honest", "all dos", "no attack"))
    assert (said.objection, said.objected_to, said.refused) == ("", (2, 3), (2,))


def test_a_candidate_that_flags_nothing_does_not_get_a_sound_one_refused():
    """A twentieth of this site's benign rows look like attacks to any sound model."""
    odd = table(("dos",), 25, 3).with_columns(label=pl.lit("benign"))
    said = judge(pl.concat([table(ALL, 900), odd])).of_candidates(candidates("honest", "no attack"))
    assert (said.objected_to, said.refused) == ((2,), ())


def test_a_site_with_few_benign_rows_leaves_the_admission_to_others():
    assert judge(table(("dos", "scan"), 900)).of_candidates(candidates("honest", "all dos")).refused is None


@pytest.mark.parametrize(
    ("lies", "objection"),
    [
        (("no dos", "no scan"), ""),
        (("no dos", "no attack"), "it misses far more dos flows than the last shared model"),
        (("no dos", "all dos"), "it misses far more dos flows than the last shared model"),
        (("all dos", "all dos"), "every candidate raises too many false alarms here"),
    ],
)
def test_a_site_keeps_its_last_model_if_the_admitted_candidates_together_are_worse(lies, objection):
    assert judge(last="honest").of_candidates(candidates(*lies)).objection == objection
