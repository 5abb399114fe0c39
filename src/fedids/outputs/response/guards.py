"""Says which addresses and names no action may touch, whoever approves it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address

from fedids.core.addresses import Address, Network, parse_address
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.triage.suppressions import End
from fedids.detection.peers.name_patterns import NamePattern
from fedids.outputs.response.actions import Kind

Networks = tuple[Network, ...]

# A name must fit into DNS with the policy zone's own name after it.
_LONGEST_NAME = 230


@dataclass(frozen=True)
class SiteAddresses:
    """What a site knows about addresses, apart from its incidents.

    `internal` holds the private and reserved ranges and the site's public ones. `home` is what the detector
    was given as `--home`, and `allowed` is the allowlist. `parties` are the addresses of the federation's
    members, and `doubt` says why that list may be incomplete. `witnesses` is how many sites reported each
    listed address. `tenant` is the tenant whose network the enforcers guard.
    """

    internal: Networks
    home: Networks = ()
    allowed: tuple[End, ...] = ()
    parties: tuple[End, ...] = ()
    witnesses: Mapping[str, int] = field(default_factory=dict)
    doubt: str | None = None
    tenant: str | None = None

    def is_home(self, address: Address) -> bool:
        is_host = not (address.is_loopback or address.is_unspecified or address.is_multicast)
        return is_host and _within(address, self.home or self.internal)

    def protects(self, kind: Kind, subject: Address | str, incident: Incident | None = None) -> str | None:
        """Return why the action is forbidden, or None if it is not. `incident` is one of its grounds."""
        address = str(subject) if kind == "block-name" else ip_address(subject)
        if _within(address, self.allowed):
            return f"{address} is on the allowlist"
        if _within(address, self.parties):
            return f"{address} is a party to the federation"
        if isinstance(address, str):
            return None if is_blockable_name(address) else f"{address} is not a name that can be blocked"
        if kind == "block" and _within(address, (*self.home, *self.internal)):
            return f"{address} is a home, private or reserved address"
        if kind == "isolate" and not self.is_home(address):
            return f"{address} is not a home host"
        return self._protects_in(incident, kind, address) if incident else None

    def _protects_in(self, incident: Incident, kind: Kind, address: Address) -> str | None:
        if kind == "isolate":
            # An enforcer knows only addresses, and another tenant may give the same one to another host.
            return None if incident.tenant == self.tenant else f"{address} is a host of another tenant"
        if incident.tenant and incident.home and address == parse_address(incident.host):
            return f"{address} is a home host of a tenant"
        names = (item.name for item in incident.evidence if item.name and parse_address(item.peer) == address)
        if any(_within(name, self.allowed) for name in names):
            return f"{address} was reached by a name on the allowlist"
        return None


def is_blockable_name(name: str) -> bool:
    """Tell whether a text from a log means one name, and nothing else, in a response policy zone.

    There a wildcard covers a whole domain, and a last label such as `rpz-ip` covers networks or clients.
    """
    is_special = name.rpartition(".")[2].startswith("rpz-")
    return NamePattern.parse(name) == NamePattern(name) and len(name) <= _LONGEST_NAME and not is_special


def _within(subject: Address | str, ends: Iterable[End]) -> bool:
    if isinstance(subject, str):
        return any(isinstance(end, NamePattern) and end.matches(subject) for end in ends)
    return any(not isinstance(end, NamePattern) and subject in end for end in ends)
