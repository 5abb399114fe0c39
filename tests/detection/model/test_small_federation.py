"""The model of three small sites that label themselves, run on real networks that it has never met."""

import pytest

import fedids
from benchmarks.detect_hosts import CAMPUS, captures
from fedids.detection.run import detect
from tests.detection.detectors.test_floor import actions

SITES = {
    "a": ("ctu-238-1-trickbot", "ctu-normal-20"),
    "b": ("ctu-246-1-dridex", "m57-11-18"),
    "c": ("ctu-normal-7-bittorrent", "iot23-benign-4-1"),
}


@pytest.fixture(scope="module")
def by_name(shared):
    return {capture.name: capture for capture in captures(shared / "captures")}


@pytest.fixture(scope="module")
def model(by_name, tmp_path_factory):
    sites = {site: [by_name[name].path for name in names] for site, names in SITES.items()}
    run = fedids.train(out=tmp_path_factory.mktemp("small") / "run", sites=sites, baselines=False)
    return fedids.load(run.folder / "model.safetensors")


@pytest.mark.parametrize("name", ["ctu50-008", CAMPUS])
def test_it_names_no_clean_host_proposes_no_action_and_adds_few_incidents(name, by_name, model):
    capture = by_name[name]
    alone, joined = (detect(one, capture.path, home=capture.home).incidents for one in (None, model))
    assert not {one.host for one in joined if one.severity != "low"} & set(capture.benign)
    assert actions(joined, capture.home) == actions(alone, capture.home)
    assert len(joined) <= len(alone) + 20


def test_it_recognises_the_same_family_on_another_machine(by_name, model):
    capture = by_name["ctu-241-1-trickbot"]
    found = [one for one in detect(model, capture.path).incidents if one.host in capture.malicious]
    assert any(
        item.detector == "recognised-calls" and item.strength >= 1 for one in found for item in one.evidence
    )
