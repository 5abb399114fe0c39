"""What every transport promises. A new one needs a line in TRANSPORTS."""

import random

import pytest

from fedids.core.errors import FedidsError
from fedids.federation.transports.flower import FlowerTransport
from tests.federation.transports.ends import in_process, meet, on_flare, on_flower

pytestmark = pytest.mark.slow

TRANSPORTS = {"in-process": in_process, "flare": on_flare, "flower": on_flower}
PATIENCE = 300


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request, tmp_path_factory):
    with TRANSPORTS[request.param](tmp_path_factory.mktemp(request.param)) as started:
        yield started


def test_each_party_gets_its_own_bytes_of_any_length_and_a_stranger_is_absent(transport):
    large = random.Random(0).randbytes(6_000_000)
    answers = transport.exchange({"north": large, "south": b"", "nobody": b"?"}, None)
    assert answers == {"north": b"north" + large, "south": b"south"}


def test_no_requests_give_no_answers(transport):
    assert transport.exchange({}, None) == {}


def test_parties_work_side_by_side(transport, tmp_path):
    requests = {"north": meet(tmp_path / "n", tmp_path / "s"), "south": meet(tmp_path / "s", tmp_path / "n")}
    assert transport.exchange(requests, PATIENCE) == {"north": b"met", "south": b"met"}


def test_late_and_failing_parties_are_absent_and_a_late_answer_is_never_taken_for_the_next(
    transport, tmp_path
):
    assert transport.exchange({"north": meet(tmp_path / "n", tmp_path / "go")}, 0.5) == {}
    (tmp_path / "go").touch()
    assert transport.exchange({"north": b" again", "south": b"fail"}, None) == {"north": b"north again"}


def test_flower_is_refused_while_its_telemetry_is_on(monkeypatch):
    monkeypatch.delenv("FLWR_TELEMETRY_ENABLED", raising=False)
    with pytest.raises(FedidsError, match="FLWR_TELEMETRY_ENABLED=0"):
        FlowerTransport(None)
