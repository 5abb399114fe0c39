"""A connection that passes two routers counts once, whatever their active timeouts."""

import pytest

from fedids.detection.run import detect
from tests.flows.connections.records import by_export, lines, record, session

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("timeouts", [(60, 300), (300, 60), (60, 60)])
def test_an_upload_that_one_router_has_finished_is_not_added_to_anothers_open_one(tmp_path, timeouts):
    # Other traffic keeps the log's clock going, so that the connections are given out before its end.
    records = [record(at, src_addr="192.0.2.1", dst_addr="10.0.0.9", port=2000 + at) for at in range(9000)]
    for number, active in enumerate(timeouts):
        own = session(6000 + 0.4 * number, 1200 // active, active, sampler_address=f"10.0.0.{number + 1}")
        for upwards in own[::2]:
            upwards |= {"packets": 400 * active, "bytes": 500_000 * active}
        records += own
    (tmp_path / "flows.json").write_bytes(lines(by_export(records)))
    found = detect(None, tmp_path / "flows.json", home=["10.0.0.0/8"]).incidents
    (incident,) = (one for one in found if one.summary.startswith("Large upload"))
    assert "Sent 600 MB" in incident.summary
    assert "in 1 connection" in incident.summary
