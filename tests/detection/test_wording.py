import pytest

from fedids.detection.wording import uncapitalised


@pytest.mark.parametrize(
    ("title", "inside"),
    [("Beacon", "beacon"), ("A session", "a session"), ("DNS tunnel", "DNS tunnel"), ("P2P use", "P2P use")],
)
def test_a_title_inside_a_sentence_keeps_only_an_abbreviations_capital(title, inside):
    assert uncapitalised(title) == inside
