"""Makes the tokens that stand for a site's subjects, and opens those of other sites.

A subject's own key comes from the members' key and from each keeper's PRF of it. So one honest keeper's quota
bounds the guesses of all the others together, and without a member nobody can guess at all. Each keeper has a
quota of its own, so two keepers must have a part in all the tokens that a site shows in a day.
"""

import hmac
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import Field

from fedids.core.records import Name, join, require
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_if_present
from fedids.federation.site import Site
from fedids.intelligence.exchange import oprf
from fedids.intelligence.exchange.keys import HeldKey
from fedids.intelligence.exchange.listings import Indicator, Witness
from fedids.intelligence.exchange.messages import FEWEST_KEEPERS, QUOTA, Blinded, Evaluation, day_of
from fedids.intelligence.exchange.subjects import token_of
from fedids.secagg.signed import Signed

TOKENS_FILE = "sightings-tokens.json"

_NONCE_BYTES, _KEY_BYTES = 12, 32
_SUBJECT_BYTES = 128  # all are padded to this, since a length says something of a subject


@dataclass(frozen=True)
class TokenOpening:
    """A subject and its key. Whoever has them can check the token and its witnesses' proofs, and no more."""

    subject: str
    key: bytes

    @property
    def token(self) -> str:
        return token_of(self.key, self.subject)

    def proof(self, site: str) -> str:
        """Return the proof that `site` knows the subject, and did not copy the token from
        another's report.
        """
        return token_of(self.key, f"known to {site}")

    def proven(self, indicator: Indicator) -> tuple[Witness, ...]:
        return tuple(one for one in indicator.witnesses if one.proof == self.proof(one.site))

    def sealed(self, members: HeldKey) -> bytes:
        nonce, content = secrets.token_bytes(_NONCE_BYTES), self.subject.encode().ljust(_SUBJECT_BYTES)
        return nonce + _cipher(members).encrypt(nonce, self.key + content, None)


def opening_of(indicator: Indicator, members: HeldKey) -> TokenOpening | None:
    """Return the opening from the first witness whose seal matches the token, or None."""
    for sealed in filter(None, (witness.sealed for witness in indicator.witnesses)):
        with suppress(InvalidTag, ValueError):
            content = _cipher(members).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
            opening = TokenOpening(content[_KEY_BYTES:].decode().rstrip(), content[:_KEY_BYTES])
            if opening.token == indicator.token:
                return opening
    return None


def _cipher(members: HeldKey) -> AESGCM:
    return AESGCM(hmac.digest(members.secret, b"fedids sealed subjects", "sha256"))


class _Day(Versioned):
    """What a site has had evaluated on one day.

    `asked` has each subject's blinded point, and `outputs` its PRF under each of the `keepers`' keys.
    `constant` has the keys that took part in every report of the day, and is None before the first.
    """

    version: int = 2
    day: int
    blinding: bytes
    asked: dict[str, bytes] = Field(default_factory=dict)
    keepers: dict[Name, bytes] = Field(default_factory=dict)
    outputs: dict[Name, dict[str, bytes]] = Field(default_factory=dict)
    constant: dict[Name, bytes] | None = None


class Tokens:
    """A site's tokens for the day of the members' key.

    Their file names subjects, so it is kept in `state`.
    """

    def __init__(self, site: Site, members: HeldKey, state: Path) -> None:
        self._path = state / TOKENS_FILE
        self._site, self._members, day = site, members, day_of(members.made)
        self._stored = stored = read_if_present(self._path, _Day)
        # Going back and forth between two days' keys would make the site forget its keepers.
        require(stored is None or stored.day <= day, "the site has gone on to a later day's key")
        self._day = (
            stored if stored and stored.day == day else _Day(day=day, blinding=secrets.token_bytes(32))
        )

    def blind(self, subjects: Iterable[str], keepers: Mapping[str, bytes]) -> Blinded:
        """Blind the subjects that some keeper has yet to evaluate.

        If the quota is short, earlier subjects win.
        """
        outputs, asked, points, withheld = self._outputs_under(keepers), dict(self._day.asked), [], 0
        for subject in subjects:
            if subject not in asked and len(asked) >= QUOTA:
                withheld += 1
            elif not all(subject in known for known in outputs.values()):
                asked[subject] = asked.get(subject) or oprf.blind(self._day.blinding, subject)
                points.append(asked[subject])
        self._keep(asked=asked, keepers=dict(keepers), outputs=outputs)
        return Blinded(day=self._day.day, points=tuple(sorted(points)), withheld=withheld)

    def take(self, keepers: Mapping[str, bytes], evaluations: Sequence[Signed]) -> None:
        """Store the keepers' evaluations.

        Each must be signed by a keeper, since any other key would have no quota.
        """
        outputs, charter = self._outputs_under(keepers), self._site.charter
        parties = charter.keepers_by_name
        require(keepers.keys() <= parties.keys(), "a key for the tokens is not a keeper's")
        subjects = {point: subject for subject, point in self._day.asked.items()}
        for signed in evaluations:
            require(signed.sender in keepers, f"{signed.sender} has no part in the tokens")
            signed.verify(parties[signed.sender], charter.id)
            said = signed.read(Evaluation)
            require(said.key == keepers[signed.sender], f"{signed.sender} evaluated under another key")
            for point, result in zip(said.points, said.results, strict=False):
                if subject := subjects.get(point):
                    outputs[signed.sender][subject] = oprf.finalize(self._day.blinding, subject, result)
        before = keepers if self._day.constant is None else self._day.constant
        constant = dict(sorted(keepers.items() & before.items()))
        require(
            len(constant) >= FEWEST_KEEPERS,
            f"tokens need {FEWEST_KEEPERS} keepers that have had a part in all of the day's tokens",
        )
        self._keep(keepers=dict(keepers), outputs=outputs, constant=constant)

    def openings(self) -> dict[str, TokenOpening]:
        """Return the opening of each subject that every keeper has evaluated."""
        outputs = [known for _, known in sorted(self._day.outputs.items())]
        return {
            subject: TokenOpening(
                subject,
                hmac.digest(self._members.secret, join(known[subject] for known in outputs), "sha256"),
            )
            for subject in self._day.asked
            if all(subject in known for known in outputs)
        }

    def _outputs_under(self, keepers: Mapping[str, bytes]) -> dict[str, dict[str, bytes]]:
        require(len(keepers) >= FEWEST_KEEPERS, f"tokens need the keys of {FEWEST_KEEPERS} keepers")
        day = self._day
        return {
            name: dict(day.outputs[name]) if day.keepers.get(name) == key else {}
            for name, key in keepers.items()
        }

    def _keep(self, **changes: object) -> None:
        self._day = self._day.updated(**changes)
        if self._day != self._stored:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file(self._path, self._day.to_bytes(), private=True)
