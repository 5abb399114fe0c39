"""A site's settings for the exchange, which are the table `[intelligence]` of its site.toml."""

from typing import Annotated

from pydantic import AfterValidator, Field

from fedids.core.addresses import require_network
from fedids.core.records import Name, Record
from fedids.intelligence.exchange.listings import EXPORT_WITNESSES, FEWEST_WITNESSES, MOST_WITNESSES


class Sharing(Record):
    """What a site shares and accepts.

    A site always takes listings, and ignores those with fewer than `witnesses`. It reports attackers only
    with `share`, and ordinary services only with `vouch`. `own` adds to the private ranges.

    With `one_witness`, the site may publish indicators, and takes those of all sites or of the sites named.
    With `client_alerts`, a listed TLS client is a medium finding and not a low one.
    """

    share: bool = False
    vouch: bool = False
    witnesses: int = Field(default=FEWEST_WITNESSES, ge=FEWEST_WITNESSES, le=MOST_WITNESSES)
    export_witnesses: int = Field(default=EXPORT_WITNESSES, ge=FEWEST_WITNESSES, le=MOST_WITNESSES)
    own: tuple[Annotated[str, AfterValidator(lambda text: str(require_network(text)))], ...] = ()
    one_witness: bool | tuple[Name, ...] = False
    client_alerts: bool = False

    def takes_from(self, site: str) -> bool:
        """Return whether this site takes the indicators that `site` publishes on its word alone."""
        return self.one_witness if isinstance(self.one_witness, bool) else site in self.one_witness
