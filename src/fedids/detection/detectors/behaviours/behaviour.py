"""The Python side of a behaviour: its name, and the function that puts its findings into words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fedids.detection import wording
from fedids.detection.state.marks import Kind


@dataclass(frozen=True)
class Facts:
    """What a behaviour is given to describe a finding.

    Addresses, port and names are from one of its flows.
    """

    flows: int
    seconds: float
    """The time from the first flow's start to the last flow's start."""
    lasted: float
    """The time from the first flow's start to the last flow's end."""
    figures: Sequence[float]
    """The behaviour's own numbers, as they were when the finding was last at its strongest."""
    judged_flows: int
    """The number of flows at the time of `figures`."""
    dst_ip: str
    port: int | None
    protocol: int | None
    to_home: bool
    name: str | None
    """The peer's name, or its domain if the flows had many names under that."""
    domain: str | None
    proxied: bool
    sampled: bool = False
    example: str = ""
    """For a finding in a host's log, the account or page of that one action."""

    @property
    def peer(self) -> str | None:
        """The peer's address, or None if `dst_ip` is only a proxy's."""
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
        """A phrase such as "12 calls to 192.0.2.1:443 in 3 hours"."""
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
    """A title to use in place of the behaviour's own."""
    to_home: bool | None = None
    """Whether its many targets are home hosts, if the behaviour can have either kind."""
    ports: tuple[int, ...] = ()
    about: str | None = None
    """The value for `Evidence.about`."""


@dataclass(frozen=True)
class Behaviour:
    name: str
    title: str
    kind: Kind
    describe: Callable[[Facts], Description]
    shared: tuple[str, ...] = ("conversation",)
    """The fields of an event that all flows of a finding share. Self-labelling finds them again by these.

    If there are none, self-labelling lists the conversation of each flow that was marked.
    """
    flags: int = 0
    """The flags that all flows of a finding have."""
    teachable: bool = True
    """Whether a model can learn from the flows.

    If only their number gives them away, it would learn to accuse ordinary ones.
    """
    victim: Callable[[Sequence[float], str], str] | None = None
    """A function from a finding's figures and one flow's target to the address or prefix under attack."""
    size: int | None = None
    """The place of the figure that tells how large a finding is, which a suppression can limit."""
    scattered: bool = False
    """Whether a finding has so many other ends that only their range says where it goes."""
