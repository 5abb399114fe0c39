"""The oblivious PRF against published values: RFC 9497, appendix A.1.2, and RFC 9380, appendix J.5.1.

RFC 9497 writes points as ristretto255 does, so RFC 9496's encoding is worked out here with plain integers.
"""

from itertools import product

import pytest
from nacl import bindings as sodium

from fedids.intelligence.exchange import oprf

P = 2**255 - 19
ORDER = 2**252 + 27742317777372353535851937790883648493
D = -121665 * pow(121666, -1, P) % P
ROOT_OF_MINUS_ONE = pow(2, (P - 1) // 4, P)

KEY = "e6f73f344b79b379f1a0dd37e07ff62e38d9f71345ce62ae3a9bc60b04ccd909"
PUBLIC = "c803e2cc6b05fc15064549b5920659ca4a77b2cca6f04f6b357009335476ad4e"
SUBJECTS = ("\x00", "Z" * 17)
BLINDS = (
    "64d37aed22a27f5191de1c1d69fadb899d8862b58eb4220029e036ec4c1f6706",
    "222a5e897cf59db8145db8d16e597e8facb80ae7d4e26d9881aa6f61d645fc0e",
)
BLINDED = (
    "863f330cc1a1259ed5a5998a23acfd37fb4351a793a5b3c090b642ddc439b945",
    "90a0145ea9da29254c3a56be4fe185465ebb3bf2a1801f7124bbbadac751e654",
)
EVALUATED = (
    "aa8fa048764d5623868679402ff6108d2521884fa138cd7f9c7669a9a014267e",
    "cc5ac221950a49ceaa73c8db41b82c20372a4c8d63e5dded2db920b7eee36a2a",
)
OUTPUTS = (  # their first halves
    "b58cfbe118e0cb94d79b5fd6a6dafb98764dff49c14e1770b566e42402da1a7d",
    "8a9a2f3c7f085b65933594309041fc1898d42d0858e59f90814ae90571a6df60",
)
NONCE = "222a5e897cf59db8145db8d16e597e8facb80ae7d4e26d9881aa6f61d645fc0e"
PROOF_OF_FIRST = (
    "ddef93772692e535d1a53903db24367355cc2cc78de93b3be5a8ffcc6985dd06"
    "6d4346421d17bf5117a2a1ff0fcb2a759f58a539dfbe857a40bce4cf49ec600d"
)
PROOF_OF_BOTH = (
    "cc203910175d786927eeb44ea847328047892ddf8590e723c37205cb74600b0a"
    "5ab5337c8eb4ceae0494c2cf89529dcf94572ed267473d567aeed6ab873dee08"
)


def even(value):
    return value % P if value % P % 2 == 0 else -value % P


def root(square):
    guess = pow(square, (P + 3) // 8, P)
    [found] = [even(r) for r in (guess, guess * ROOT_OF_MINUS_ONE) if (r * r - square) % P == 0]
    return found


def over(above, below):
    return above * pow(below, -1, P) % P


def edwards(x, y):
    return (y | x % 2 << 255).to_bytes(32, "little")


def from_ristretto(text):
    """Of the four points that the text stands for, the one in the prime-order group."""
    s = int.from_bytes(bytes.fromhex(text), "little")
    y = over(1 - s * s, 1 + s * s)
    point = edwards(root(over(y * y - 1, D * y * y + 1)), y)
    for _ in range(2):
        point = sodium.crypto_core_ed25519_add(point, point)
    return sodium.crypto_scalarmult_ed25519_noclamp(pow(4, -1, ORDER).to_bytes(32, "little"), point)


def to_ristretto(point):
    sign, y = divmod(int.from_bytes(point, "little"), 2**255)
    x = root(over(y * y - 1, D * y * y + 1)) * (-1) ** sign
    if x * y % P % 2:
        x, y = y * ROOT_OF_MINUS_ONE, x * ROOT_OF_MINUS_ONE
    y = -y if x % P % 2 else y
    return root(over(1 - y, 1 + y)).to_bytes(32, "little")


@pytest.fixture(autouse=True)
def ristretto_suite(monkeypatch):
    monkeypatch.setattr(oprf, "_CONTEXT", b"OPRFV1-\x01-ristretto255-SHA512")
    monkeypatch.setattr(oprf, "_points", lambda *points: oprf._framed(*map(to_ristretto, points)))
    monkeypatch.setattr(oprf, "_blinding", lambda secret, _: secret)
    monkeypatch.setattr(oprf, "new_key", lambda: bytes.fromhex(NONCE))


def test_the_public_key_evaluation_and_proof_are_the_published_ones():
    assert to_ristretto(oprf.public_key(bytes.fromhex(KEY))).hex() == PUBLIC
    [result], proof = oprf.evaluate(bytes.fromhex(KEY), [from_ristretto(BLINDED[0])])
    assert (to_ristretto(result).hex(), proof.hex()) == (EVALUATED[0], PROOF_OF_FIRST)


def test_the_published_proof_of_a_batch_verifies_and_its_outputs_follow():
    points, results = ([*map(from_ristretto, texts)] for texts in (BLINDED, EVALUATED))
    oprf.verify(from_ristretto(PUBLIC), points, results, bytes.fromhex(PROOF_OF_BOTH))
    outputs = map(oprf.finalize, map(bytes.fromhex, BLINDS), SUBJECTS, results)
    assert tuple(output.hex() for output in outputs) == OUTPUTS


def test_the_map_to_the_group_gives_the_published_point_up_to_signs():
    """libsodium takes each half's sign from its top bit, where the RFC derives it from the rest."""
    halves = (
        0x03FEF4813C8CB5F98C6EEF88FAE174E6E7D5380DE2B007799AC7EE712D203F3A,
        0x780BDDDD137290C8F589DC687795AAFAE35F6B674668D92BF92AE793E6A60C75,
    )
    signed = product(*([edwards(sign, half) for sign in (0, 1)] for half in halves))
    assert edwards(
        0x3C3DA6925A3C3C268448DCABB47CCDE5439559D9599646A8260E47B1E4822FC6,
        0x09A6C8561A0B22BEF63124C588CE4C62EA83A3C899763AF26D795302E115DC21,
    ) in [oprf._mapped(first + second) for first, second in signed]
