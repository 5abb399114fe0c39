"""Campaigns from one exchange to the next."""

from datetime import UTC, datetime, timedelta

from fedids.intelligence.exchange.campaigns import Campaign, merge_with_stored

NOW, HOUR = datetime(2026, 3, 1, 12, tzinfo=UTC), timedelta(hours=1)


def test_a_campaign_stays_one_when_its_token_changes_after_an_empty_exchange():
    def under(key):
        sites = dict.fromkeys(("a", "b", "c"), 100)
        seen = {"families": ("scan",), "sites": sites, "first": NOW - HOUR, "last": NOW}
        return Campaign(**seen, token=key * 32, key=key * 64, listed_until=NOW + HOUR)

    lapsed = merge_with_stored([under("a")], [], NOW)
    assert [one.listed_until for one in lapsed] == [None]
    assert [one.token for one in merge_with_stored(lapsed, [under("b")], NOW)] == ["b" * 32]
