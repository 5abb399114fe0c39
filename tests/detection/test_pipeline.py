import pytest

from fedids import FedidsError
from fedids.core.bounds import BOUNDS
from fedids.detection import pipeline, summaries
from fedids.detection.engine import Engine
from fedids.detection.ingest.reading import unread
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.flows import ReadOptions, read_flows
from fedids.flows.files import content
from tests.detection.office import Conn, browsing, clock, write_conns
from tests.detection.support import rule_model, until

pytestmark = pytest.mark.slow


@pytest.fixture
def busy(tmp_path, monkeypatch):
    """A log of several batches, in which many hosts' findings are equally strong."""
    monkeypatch.setattr(content, "_MOST_LINES", 4000)
    monkeypatch.setattr(BOUNDS, "pending_flows", 50)
    conns = browsing(12) * 20
    for host in (f"10.0.1.{n}" for n in range(8)):
        conns += [Conn(at, host, f"203.{n}.0.1", 4444) for n in range(2) for at in clock(400, 12)]
        conns += [Conn(at, host, f"204.{n % 4}.0.1", 81, 300) for n, at in enumerate(clock(300, 12, 0.1))]
        conns += [Conn(at, host, "205.0.0.1", 6667, state="S0") for at in clock(900, 12)]
        conns += [Conn(at, host, "206.0.0.1", 6667) for at in clock(900, 2)]
    return write_conns(tmp_path / "conn.log", conns)


def stored(state):
    with Store(state) as store:
        found = store.incidents(limit=-1)
        return [(one, [flows.table.rows() for flows in store.flows(one.id)]) for one in found]


def test_results_depend_neither_on_the_cores_nor_on_the_commits(busy, tmp_path, monkeypatch):
    model = rule_model()
    with Store(tmp_path / "in turn", create=True) as store:
        engine = Engine(model, store)
        for [(flows, _)] in unread(busy, ReadOptions(activity=True), None, {}):
            engine.process([flows])
    expected = stored(tmp_path / "in turn")
    detectors = {item.detector for incident, _ in expected for item in incident.evidence}
    assert {"beacon", "rotation", "dead-server", "recognised-calls"} <= detectors
    monkeypatch.setattr(summaries, "EVENTS_FOR_THREADS", 100)
    for cores, seconds in ((2, 0), (3, 1000)):
        monkeypatch.setattr(summaries, "cores", lambda cores=cores: cores)
        monkeypatch.setattr(pipeline, "COMMIT_EVERY", seconds)
        detect(model, busy, state=tmp_path / str(cores))
        assert stored(tmp_path / str(cores)) == expected


@pytest.mark.parametrize("step", ["observe", "commit"])
def test_a_run_that_fails_in_any_step_leaves_its_flows_to_the_next(step, busy, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "COMMIT_EVERY", 0)
    sound, calls = getattr(Engine, step), []

    def failing(engine, *work):
        calls.append(work)
        if len(calls) == 3:
            raise FedidsError("the disk is full")
        return sound(engine, *work)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, step, failing)
        with pytest.raises(FedidsError, match="disk"):
            detect(None, busy, state=tmp_path / "state")
    again = detect(None, busy, state=tmp_path / "state")
    assert again.status.rows_scored == again.counts.rows


def test_an_input_that_stalls_does_not_keep_the_state_locked(tmp_path, monkeypatch):
    def stalling():
        yield [(read_flows(write_conns(tmp_path / "conn.log", browsing(1))), None)]
        with Store(tmp_path) as other:
            until(lambda: other.status().rows_read == 60, seconds=20)
            other.set_note("written", True)

    monkeypatch.setattr(pipeline, "COMMIT_EVERY", 0.5)
    with Store(tmp_path, create=True) as store:
        pipeline.process_all(Engine(None, store), stalling())
        assert store.note("written")
