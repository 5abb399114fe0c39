"""The consoles of a deployed coordinator, keeper and site, while they train and afterwards."""

import pytest

from tests.console.support import Visitor
from tests.deployment.running.test_service import Meddled, home, original, start, until_idle  # noqa: F401

pytestmark = pytest.mark.slow


def test_every_partys_pages_show_during_a_training_and_after_it(home, start):  # noqa: F811
    coordinator, parties = start()
    consoles = {name: Visitor(home / name) for name in ("coordinator", "core", "north")}
    meanwhile = []

    def look(request):
        meanwhile.append(consoles["coordinator"].get("federation"))
        return request

    parties["north"] = Meddled(parties["north"], look)
    until_idle(coordinator)
    assert all(page.status == 200 and "damaged" not in page.text for page in meanwhile)
    assert any("The training is under way" in page.text for page in meanwhile)

    pages = {name: console.tour() for name, console in consoles.items()}
    assert {page.status for own in pages.values() for page in own.values()} == {200}
    assert all("The training finished" in pages[name]["/federation"].text for name in ("coordinator", "core"))
    for fact in ("Standing good", "Trust 1.00", "Updates accepted 2 in 2 rounds"):
        assert fact in pages["north"]["/sites/north/standing"].text
    assert not any(
        "None" in page.text for own in pages.values() for page in own.values() if "h1" in page.tags
    )
    assert "Model 1 is the candidate" in pages["north"]["/sites/north/models"].text
