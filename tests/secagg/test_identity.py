import base64
import hashlib
import json
import secrets

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.ledger.entries import Spent
from fedids.ledger.notes import Checkpoint
from fedids.secagg import masks, ring
from fedids.secagg.identity import KEY_FILE, Identity
from fedids.secagg.signed import Signed

FEDERATION = "f" * 64


def identity(name):
    return Identity(name, secrets.token_bytes(32))


def test_keys_are_private_lasting_and_never_the_same(tmp_path):
    party = Identity.create(tmp_path / "one", "north").public
    assert (tmp_path / "one" / KEY_FILE).stat().st_mode & 0o777 == 0o600
    assert Identity.create(tmp_path / "one", "north").public == party
    assert Identity.create(tmp_path / "two", "north").public.signing != party.signing
    with pytest.raises(FedidsError, match="holds the keys of north"):
        Identity.create(tmp_path / "one", "south")
    with pytest.raises(FedidsError, match="cannot be a name"):
        Identity.create(tmp_path / "three", "../north")


def test_a_newer_or_damaged_key_file_is_refused(tmp_path):
    Identity.create(tmp_path, "north")
    path = tmp_path / KEY_FILE
    for content, message in (
        (json.dumps(json.loads(path.read_text()) | {"version": 2}), "Upgrade"),
        ("", "damaged"),
    ):
        path.write_text(content)
        with pytest.raises(FedidsError, match=message):
            Identity.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"federation": "0" * 64}, {"recipient": "other"}, {"round": 2}, {"kind": "Done"}, {"body": "{}"}],
)
def test_a_signature_covers_every_field(change):
    site = identity("north")
    signed = Signed.make(site, FEDERATION, "coordinator", 1, Spent(training=1, spent=None))
    signed.verify(site.public, FEDERATION)
    changed = signed.model_copy(update=change)
    with pytest.raises(Refused, match="signature is not north's"):
        changed.verify(site.public, changed.federation)


def test_a_seed_opens_for_the_other_keepers_and_only_in_its_own_context():
    keepers, words = [identity(f"keeper{number}") for number in range(3)], np.arange(9, dtype=np.uint64)
    place = [FEDERATION, 1, "model", "north"]
    context = masks.context_of(*place)
    masked = masks.mask(words, [keeper.public for keeper in keepers], context)
    held = [
        masks.open_seeds(k, n, masked.sealed[n], masked.seed_hashes, context) for n, k in enumerate(keepers)
    ]
    assert [sorted(seeds) for seeds in held] == [[1, 2], [0, 2], [0, 1]]
    total = sum(masks.expand(seed, context, 9) for seed in (held[0] | held[1]).values())
    assert ring.signed(ring.unpack(masked.vector) + total).tolist() == words.tolist()
    for at in range(len(place)):
        elsewhere = masks.context_of(*place[:at], "other", *place[at + 1 :])
        with pytest.raises(Refused, match="cannot open"):
            masks.open_seeds(keepers[0], 0, masked.sealed[0], masked.seed_hashes, elsewhere)


def test_a_malformed_sealing_key_is_refused():
    party = identity("north").public
    with pytest.raises(Refused, match="sealing key of north"):
        party.model_copy(update={"sealing": b"\xff" * len(party.sealing)}).seal(b"secret", b"")


def test_a_checkpoint_is_a_c2sp_note_with_timestamped_cosignatures():
    log, keeper, checkpoint = identity("coordinator"), identity("core"), Checkpoint("fedids/ab", 7, bytes(32))
    note = checkpoint.note([checkpoint.sign(log), checkpoint.cosign(keeper, 1_700_000_000)])
    text, lines = note.split("\n\n")
    assert text == f"fedids/ab\n7\n{'A' * 43}="
    expected = [
        ("fedids/ab", log, b"\x01", b"", ""),
        ("core", keeper, b"\x04", (1_700_000_000).to_bytes(8), "cosignature/v1\ntime 1700000000\n"),
    ]
    for line, (name, party, key_type, time, header) in zip(lines.splitlines(), expected, strict=True):
        dash, signer, content = line.split(" ")
        content, key = base64.b64decode(content), party.public.signing
        assert (dash, signer) == ("\N{EM DASH}", name)
        assert content[:-64] == hashlib.sha256(name.encode() + b"\n" + key_type + key).digest()[:4] + time
        Ed25519PublicKey.from_public_bytes(key).verify(content[-64:], f"{header}{text}\n".encode())
    assert Checkpoint.of(note) == checkpoint
