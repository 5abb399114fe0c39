"""A model's word on calls to a web port."""

import pytest

from fedids.detection.run import detect
from tests.detection.support import flow, rule_model, write_log


@pytest.mark.parametrize(("seconds_apart", "named"), [(2, False), (90, True)])
def test_one_burst_of_a_browser_names_no_host(tmp_path, seconds_apart, named):
    calls = [flow(n * seconds_apart, "10.0.7.7", "198.51.100.7", 443) for n in range(7)]
    (incident,) = detect(rule_model(botnet="https"), write_log(tmp_path / "conn.log", calls)).incidents
    assert (incident.severity != "low") == named
