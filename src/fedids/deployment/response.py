"""Opening a site's responder, with the addresses that it must not block and those that other sites list."""

import socket
import time
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedids.core.addresses import require_network
from fedids.core.settings import check_settings, read_toml
from fedids.detection.incidents.triage.suppressions import End
from fedids.detection.peers.name_patterns import NamePattern
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.exemptions import NEVER_OUTSIDE
from fedids.intelligence.indicators import read_exports
from fedids.outputs.response.guards import Networks, SiteAddresses
from fedids.outputs.response.responder import Responder

if TYPE_CHECKING:
    from fedids.deployment.settings import SiteSettings

_RESOLVE_SECONDS = 300


def open_responder(state: Path | str) -> Responder:
    return Responder(Path(state), partial(_site_of, Path(state)))


def site_settings_of(state: Path) -> "SiteSettings | None":
    """Read the settings of the site whose state folder this is, if it is a site's."""
    if not (path := state.absolute().parent / "site.toml").is_file():
        return None
    from fedids.deployment.settings import SiteSettings  # a sensor that is in no federation loads none of it

    # A site that only detects has yet to choose its privacy, which has no bearing on this.
    return check_settings(read_toml(path, SiteSettings) | {"privacy": {"epsilon": "off"}}, SiteSettings, path)


def _site_of(state: Path) -> SiteAddresses:
    own: tuple[str, ...] = ()
    parties: tuple[End, ...] = ()
    doubt = None
    if settings := site_settings_of(state):
        own, host = settings.intelligence.own, settings.address.host
        if not (parties := _resolve(host, time.time() // _RESOLVE_SECONDS)):
            doubt = f"The coordinator's name, {host}, does not resolve, so the policy approves nothing."
        parties += tuple(filter(None, [NamePattern.parse(host)]))
    return SiteAddresses(
        internal=tuple(map(require_network, (*NEVER_OUTSIDE, *own))),
        allowed=tuple(read_allowlist(state)),
        parties=parties,
        witnesses={one.address: len(one.sites) for one in read_exports(state) if one.address},
        doubt=doubt,
    )


@lru_cache(maxsize=1)
def _resolve(host: str, period: float) -> Networks:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return ()
    return tuple(map(require_network, sorted({str(address[0]) for *_, address in found})))
