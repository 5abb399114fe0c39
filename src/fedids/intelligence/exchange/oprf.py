"""A verifiable oblivious PRF: the protocol of RFC 9497, in libsodium's prime-order group of Edwards25519.

A site blinds a subject, a keeper multiplies the point by its key, and the site removes the blinding. The
keeper learns nothing of the subject, and the site nothing of the output for any other. Anyone can check by
the proof that the keeper used the key that it announced. libsodium refuses points outside the group.

The RFC's suite ristretto255-SHA512 is the same group, which PyNaCl offers only in the Edwards encoding. So
the suite's name, the encoding of points and the hash to the group differ from the RFC's, and nothing else.
"""

import hashlib
import secrets
from collections.abc import Sequence
from functools import reduce

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from fedids.core.records import Refused, join, require

_CONTEXT = b"OPRFV1-\x01-fedids-edwards25519-SHA512"

_times = sodium.crypto_scalarmult_ed25519_noclamp
_add = sodium.crypto_core_ed25519_add


def new_key() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))


def public_key(key: bytes) -> bytes:
    return sodium.crypto_scalarmult_ed25519_base_noclamp(key)


def blind(secret: bytes, subject: str) -> bytes:
    return _times(_blinding(secret, subject), _mapped(_expanded(b"HashToGroup-", subject.encode())))


def finalize(secret: bytes, subject: str, evaluated: bytes) -> bytes:
    """Remove the blinding from a keeper's result, and return the first half of the RFC's output."""
    inverse = sodium.crypto_core_ed25519_scalar_invert(_blinding(secret, subject))
    try:
        transcript = _framed(subject.encode()) + _points(_times(inverse, evaluated))
    except CryptoError:
        raise Refused("an evaluation is outside the group") from None
    return hashlib.sha512(transcript + b"Finalize").digest()[:32]


def evaluate(key: bytes, points: Sequence[bytes]) -> tuple[tuple[bytes, ...], bytes]:
    """Return the results for one or more points, and one proof for them all."""
    try:
        results, public, nonce = tuple(_times(key, point) for point in points), public_key(key), new_key()
    except CryptoError:
        raise Refused("a point is outside the group") from None
    asked = _weighted_sum(_weights(public, points, results), points)
    challenge = _challenge(public, asked, _times(key, asked), public_key(nonce), _times(nonce, asked))
    product = sodium.crypto_core_ed25519_scalar_mul(challenge, key)
    return results, challenge + sodium.crypto_core_ed25519_scalar_sub(nonce, product)


def verify(public: bytes, points: Sequence[bytes], results: Sequence[bytes], proof: bytes) -> None:
    require(0 < len(points) == len(results), "there is not one result for each point")
    weights, challenge, response = _weights(public, points, results), proof[:32], proof[32:]
    try:
        asked, answered = _weighted_sum(weights, points), _weighted_sum(weights, results)
        first = _add(public_key(response), _times(challenge, public))
        second = _add(_times(response, asked), _times(challenge, answered))
    except CryptoError:
        raise Refused("an evaluation is outside the group") from None
    require(
        challenge == _challenge(public, asked, answered, first, second),
        "the evaluation is not under the announced key",
    )


def _blinding(secret: bytes, subject: str) -> bytes:
    """Derive the blinding. One secret always gives the same point, so a keeper counts a repeated
    query once.
    """
    return _scalar(join((secret, subject.encode())), b"Blind-")


def _mapped(uniform: bytes) -> bytes:
    """Map 64 bytes to the group.

    One map reaches only half of it, but the sum of two is uniform (RFC 9380).
    """
    return _add(*(sodium.crypto_core_ed25519_from_uniform(half) for half in (uniform[:32], uniform[32:])))


def _weights(public: bytes, points: Sequence[bytes], results: Sequence[bytes]) -> list[bytes]:
    seed = _framed(hashlib.sha512(_points(public) + _framed(b"Seed-" + _CONTEXT)).digest())
    pairs = enumerate(zip(points, results, strict=True))
    return [_scalar(seed + number.to_bytes(2) + _points(*pair) + b"Composite") for number, pair in pairs]


def _weighted_sum(weights: Sequence[bytes], points: Sequence[bytes]) -> bytes:
    return reduce(_add, map(_times, weights, points))


def _challenge(*points: bytes) -> bytes:
    return _scalar(_points(*points) + b"Challenge")


def _points(*points: bytes) -> bytes:
    """Encode points for hashing. The tests replace this, to check the RFC's vectors in its own encoding."""
    return _framed(*points)


def _framed(*parts: bytes) -> bytes:
    return b"".join(len(part).to_bytes(2) + part for part in parts)


def _scalar(message: bytes, purpose: bytes = b"HashToScalar-") -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(_expanded(purpose, message))


def _expanded(purpose: bytes, message: bytes) -> bytes:
    """Return 64 bytes by RFC 9380's expand_message_xmd with SHA-512."""
    domain = purpose + _CONTEXT + len(purpose + _CONTEXT).to_bytes(1)
    first = hashlib.sha512(bytes(128) + message + b"\x00\x40\x00" + domain).digest()
    return hashlib.sha512(first + b"\x01" + domain).digest()
