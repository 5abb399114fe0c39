"""A real federation in one process, with a clock that a test can move and a copy of every message."""

import base64
import hashlib
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from ipaddress import ip_address

from fedids.core.versioned import read_if_present
from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.store.database import Store
from fedids.federation.embedded import federate
from fedids.federation.messages import Done
from fedids.intelligence.exchange.correlator import exchange, read_notices
from fedids.intelligence.exchange.evaluator import Evaluator
from fedids.intelligence.exchange.messages import Evaluate
from fedids.intelligence.exchange.reporter import KEY_FILE, Reporter, _SiteState
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.exchange.tokens import Tokens
from fedids.intelligence.indicators import read_indicators
from tests.detection.support import DAY, HOUR
from tests.federation.toy import Toy

SITES = ("north", "east", "south", "west")
SCANNER = "203.0.113.66"
NOON = DAY + 12 * HOUR + 600


def incident(host=SCANNER, family="scan", count=150, last=NOON, hours=0, role="source", **rest):
    id = hashlib.sha256(f"{host} {family} {last}".encode()).hexdigest()[:32]
    first, last = (datetime.fromtimestamp(at, UTC) for at in (last - hours * HOUR, last))
    return Incident(id, family, host, role, "low", count, first, last, 0.99, "", **rest)


def attack(*arguments, failed=0, **options):
    """An incident that a model found, whose connections were all completed but for the `failed` ones."""
    one = incident(*arguments, **options)
    completed = {"completed": 2 * failed < one.count, "numbers": {"completed": one.count - failed}}
    evidence = Evidence(
        "classifier", one.kind.title, "flagged", 2.0, one.count, one.first, one.last, **completed
    )
    return replace(one, evidence=(evidence,))


def record(state, *incidents):
    with Store(state, create=True) as store, store.transaction():
        for one in incidents:
            store.save(one)


class Tapped:
    def __init__(self, party):
        self.party, self.heard, self.said = party, [], []

    def handle(self, message):
        self.heard.append(message)
        self.said.append(self.party.handle(message))
        return self.said[-1]


class World:
    """`sharing` has each site's settings, and `lies` what a dishonest one makes of its honest answers."""

    def __init__(self, folder, names):
        self.folder, self.centre, self.now = folder, folder / "centre", NOON
        self.sharing, self.lies = dict.fromkeys(names, Sharing(share=True)), {}

    def state(self, site):
        return self.folder / "states" / site

    def reporter(self, name):
        return Reporter(lambda _: self.state(name), self.sharing[name], lambda: self.now)

    def answer(self, site, request):
        name = site.identity.name
        honest = self.reporter(name).extensions[type(request)](site, request)
        return self.lies.get((name, type(honest)), lambda _, answer: answer)(site, honest)

    def evaluate(self, keeper, request):
        honest = Evaluator(lambda: self.now).extensions[Evaluate](keeper, request)
        return self.lies.get((keeper.identity.name, type(honest)), lambda _, answer: answer)(keeper, honest)

    def key(self, name="west"):
        return read_if_present(self.federation.sites[name].folder / KEY_FILE, _SiteState).key

    def openings(self, name):
        return Tokens(self.federation.sites[name], self.key(name), self.state(name)).openings()

    def see(self, sites, *incidents):
        for site in sites.split():
            record(self.state(site), *(incidents or [attack(last=self.now)]))

    def exchange(self, present=None):
        return exchange(self.federation.coordinator, self.centre, present, self.now)

    def listed(self, site="west"):
        return read_indicators(self.state(site), self.now)

    @property
    def notices(self):
        return read_notices(self.centre)


@contextmanager
def world_in(folder, learners=None, keepers=3):
    learners = learners or {name: Toy(name) for name in SITES}
    world = World(folder, learners)
    extensions = dict.fromkeys(world.reporter(next(iter(learners))).extensions, world.answer)
    with federate(
        learners,
        folder / "run",
        seed=0,
        keepers=keepers,
        extensions=extensions,
        keeper_extensions={Evaluate: world.evaluate},
    ) as world.federation:
        world.taps = {
            name: Tapped(party) for name, party in (world.federation.sites | world.federation.keepers).items()
        }
        world.federation.transport.parties |= world.taps
        yield world


def refusal(world, kind, credential=None, **fields):
    """West's reason for refusing a request, or None if it answers with Done."""
    coordinator = world.federation.coordinator
    request = kind(credential=credential or coordinator.credential("west"), **fields)
    answers = coordinator.ask({"west": request})
    return None if answers.of(Done) else answers.refusals["west"].reason


def spellings(secret):
    """Bytes as they are, in hexadecimal, and in base64 at each of its three alignments."""
    yield from (secret, secret.hex().encode())
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for skip in range(3):
            if len(whole := secret[skip:][: (len(secret) - skip) // 3 * 3]) >= 6:
                yield encode(whole)


def leaked(addresses, contents):
    """The addresses that appear as text, packed, as a number or hashed without a key."""
    everything = b"\n".join(contents)
    return [
        address
        for address in addresses
        if any(
            form in everything
            for form in (
                *spellings(address.encode()),
                # Four bytes turn up by chance in long signatures' hexadecimal, so only between quotes.
                b'"%s"' % ip_address(address).packed.hex().encode(),
                b'"%s' % base64.urlsafe_b64encode(ip_address(address).packed),
                b":%d" % int(ip_address(address)),
                hashlib.sha256(address.encode()).hexdigest()[:32].encode(),
            )
        )
    ]


def files_in(*folders):
    return [path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()]
