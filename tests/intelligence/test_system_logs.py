"""What the federation learns of the findings in hosts' own logs."""

import pytest

from fedids.detection.run import detect
from tests.flows.system_log_lines import login, request
from tests.intelligence.support import HOUR, SCANNER, files_in, spellings

pytestmark = pytest.mark.slow

USER, PAGE, LONG_AGO = "marguerite.dubois", "payroll-export", "203.0.113.5"


def test_an_attacker_is_listed_while_user_names_and_pages_stay_at_the_site(world, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    lines = [login(n - 72 * HOUR, LONG_AGO) for n in range(90)]
    lines += [login(11 * HOUR + n, SCANNER, USER) for n in range(20)]
    (logs / "auth.log").write_text(
        "".join([*lines, login(11 * HOUR + 30, SCANNER, USER, "Accepted password")])
    )
    (logs / "access.log").write_text(
        "".join(request(11 * HOUR, SCANNER, f"/{PAGE}?a={n}'+or+1=1") for n in range(5))
    )
    for site in ("north", "east"):
        told = " ".join(one.summary for one in detect(None, logs, state=world.state(site)).incidents)
        assert (USER in told, PAGE in told, LONG_AGO in told) == (True, True, True)
    world.exchange()
    assert [one.address for one in world.listed()] == [SCANNER]
    sent = [message for tap in world.taps.values() for message in (*tap.said, *tap.heard)]
    shared = b"".join([*sent, *files_in(world.centre), *files_in(world.folder / "run")])
    assert not [text for secret in (USER, PAGE) for text in spellings(secret.encode()) if text in shared]
