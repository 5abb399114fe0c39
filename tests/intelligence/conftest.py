import pytest

from tests.intelligence.support import world_in


@pytest.fixture
def world(tmp_path):
    with world_in(tmp_path) as opened:
        yield opened
