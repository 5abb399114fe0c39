"""What each behaviour says about itself, besides its compiled `observe`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fedids.detection import wording
from fedids.detection.state.marks import Kind


@dataclass(frozen=True)
class Facts:
    """What one incident holds of a finding. The addresses, port and names are those of one of its flows."""

    flows: int
    seconds: float
    """From the first start to the last."""
    lasted: float
    """From the first start to the last end."""
    figures: Sequence[float]
    """As they were when the finding was last at its strongest."""
    judged_flows: int
    """The flows up to then."""
    dst_ip: str
    port: int | None
    protocol: int | None
    to_home: bool
    name: str | None
    """The domain, if the flows had many names under it."""
    domain: str | None
    proxied: bool
    sampled: bool = False
    example: str = ""
    """For a finding in a host's log, the account or page of that one action."""

    @property
    def peer(self) -> str | None:
        """The peer's address. A proxy's is not that."""
        return None if self.proxied else self.dst_ip

    @property
    def service(self) -> str:
        place = wording.service(self.dst_ip, self.port, self.protocol)
        return f"{self.name} {'through the proxy' if self.proxied else 'at'} {place}" if self.name else place

    @property
    def span(self) -> str:
        return wording.span(self.seconds)

    @property
    def calls(self) -> str:
        """Such as "12 calls to 192.0.2.1:443 in 3 hours". A finding's day may have had only one so far."""
        return (
            f"{self.flows:,} calls to {self.service} in {self.span}"
            if self.flows > 1
            else f"a call to {self.service}"
        )


@dataclass(frozen=True)
class Description:
    """A finding in words, with the `peer`, `port` and `name` that it is about, as far as it has one."""

    text: str
    peer: str | None = None
    port: int | None = None
    name: str | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)
    title: str | None = None
    """It replaces the behaviour's own."""
    to_home: bool | None = None
    """Whether its many targets are home hosts, if the behaviour can have either kind."""
    ports: tuple[int, ...] = ()
    about: str | None = None
    """See `fedids.detection.incidents.Evidence`."""


@dataclass(frozen=True)
class Behaviour:
    name: str
    title: str
    kind: Kind
    describe: Callable[[Facts], Description]
    shared: tuple[str, ...] = ("conversation",)
    """The fields of an event that all flows of a finding share. Self-labelling finds them again by these.

    Without any, it lists the conversation of each flow that was marked.
    """
    flags: int = 0
    """The flags that they all have."""
    teachable: bool = True
    """False if only their number gives them away, so that a model would learn to accuse ordinary flows."""
    victim: Callable[[Sequence[float], str], str] | None = None
    """From a finding's figures and one flow's target, the address or prefix that it is aimed at."""
    size: int | None = None
    """The place of the figure that tells how large a finding is, which a suppression can limit."""
    scattered: bool = False
    """Whether a finding has so many other ends that only their range says where it goes."""
