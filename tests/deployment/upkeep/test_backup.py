"""Backups hold one moment of a running folder, and a restore takes only a whole, harmless one."""

import gzip
import io
import shutil
import sqlite3
import stat
import tarfile
import threading
from contextlib import closing
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.errors import FedidsError
from fedids.deployment.models.store import ModelStore
from fedids.deployment.upkeep.backup import MANIFEST_FILE, Manifest, back_up, write_backup
from fedids.deployment.upkeep.restore import restore
from fedids.deployment.users import Users
from fedids.detection.store.database import Store
from fedids.ledger.audit import verify
from fedids.ledger.pruning import prune
from tests.command import command
from tests.paths import STORED


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """An organisation with a keeper and a site, as the first release left them."""
    folder = tmp_path_factory.mktemp("acme")
    with tarfile.open(STORED / "founded-1.tar.xz") as archive:
        wanted = [member for member in archive if member.name.startswith(("core", "north"))]
        archive.extractall(folder, wanted, filter="data")
    shutil.copy(STORED / "state-1/state.sqlite", folder / "north/state")
    ModelStore(folder / "north").promote()
    return folder


@pytest.fixture
def acme(original, tmp_path):
    return shutil.copytree(original, tmp_path / "acme", symlinks=True)


def packed(folder):
    write_backup(folder, stream := io.BytesIO())
    return stream.getvalue()


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".sqlite" not in path.name
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_backup_that_the_second_release_made_is_restored_whole(tmp_path):
    archive, back = STORED / "backup-1.tar.gz", tmp_path / "back"
    command("restore", archive, back)
    with tarfile.open(archive) as tar:
        stored = {one.name: tar.extractfile(one).read() for one in tar if one.isfile()}
    changed = {
        name for name in stored if not (back / name).exists() or (back / name).read_bytes() != stored[name]
    }
    assert changed == {"fedids-backup.json", "east/users.json"}  # the manifest is dropped, and passwords end
    assert Users(back / "east").all()["ana"].role == "administrator"
    assert verify(back / "core").chain.size == 13
    assert ModelStore(back / "east").active().number == 1
    with Store(back / "east/state") as store:
        assert [one.verdict for one in store.incidents()] == ["true"]


def test_the_commands_copy_an_organisation_and_keep_its_keys_private(acme, tmp_path):
    archive, back = tmp_path / "acme.tar.gz", tmp_path / "back"
    (acme / "core/identity.key").chmod(0o644)
    (acme / "north/logs").symlink_to(STORED)
    assert f"Left out {acme}/north/logs" in command("backup", acme, archive)
    command("restore", archive, back)
    assert [mode(path) for path in (archive, back, back / "core/identity.key")] == [0o600, 0o700, 0o600]
    restored = files_in(back)
    assert [bool(restored.pop(f"{party}/restored.json")) for party in ("core", "north")] == [True, True]
    assert restored == files_in(acme)
    assert ModelStore(back / "north").active().number == 1
    assert verify(back / "core").note == verify(acme / "core").note
    assert prune(back / "core/ledger.sqlite").blocks == 0


@pytest.mark.parametrize(("backed_up", "console"), [(".", "north"), ("north/state", ".")])
def test_a_password_that_was_revoked_after_the_backup_does_not_return(acme, tmp_path, backed_up, console):
    users, back = Users(acme / backed_up / console), tmp_path / "back"
    password = users.add("ana", "administrator", "root")
    command("backup", acme / backed_up, tmp_path / "acme.tar.gz")
    assert users.signing_in("ana", password)
    said = command("restore", tmp_path / "acme.tar.gz", back)
    assert "The passwords of ana no longer work" in said
    assert f"fedids users reset {back / console} NAME" in said
    assert Users(back / console).signing_in("ana", password) is None
    assert Users(back / console).signing_in("ana", Users(back / console).reset("ana", "root"))


def test_a_database_is_copied_at_one_moment_while_it_is_written(acme, tmp_path):
    state, stop, begun = acme / "north/state", threading.Event(), threading.Event()

    def write():
        with Store(state) as store:
            store.run("PRAGMA wal_autocheckpoint = 0")  # so a copy of the main file would have none of this
            while not stop.wait(0.001):
                with store.transaction():
                    count = (store.note("first") or 0) + 1
                    store.set_note("first", count)
                    store.set_note("second", count)
                begun.set()

    (writer := threading.Thread(target=write)).start()
    try:
        assert begun.wait(60)
        archives = [packed(state) for _ in range(3)]
    finally:
        stop.set()
        writer.join()
    for number, archive in enumerate(archives):
        restore(io.BytesIO(archive), tmp_path / str(number))
        with Store(tmp_path / str(number)) as store, Store(state) as live:
            assert store.note("first") == store.note("second") > 0
            assert store.count() == live.count() > 0


def test_a_state_on_another_disk_and_a_linked_key_are_copied(acme, tmp_path):
    for name in ("state", "identity.key"):
        (acme / "north" / name).symlink_to((acme / "north" / name).rename(tmp_path / name))
    restore(io.BytesIO(packed(acme / "north")), tmp_path / "back")
    assert (tmp_path / "back/identity.key").read_bytes() == (tmp_path / "identity.key").read_bytes()
    assert not (tmp_path / "back/state").is_symlink()
    assert (tmp_path / "back/state/state.sqlite").exists()


def test_nothing_is_overwritten_and_no_damaged_database_passes_for_a_backup(acme, tmp_path):
    before = files_in(acme)
    with pytest.raises(FedidsError, match="overwrites nothing"):
        restore(io.BytesIO(packed(acme)), acme)
    with pytest.raises(FedidsError, match="exists"):
        back_up(acme / "core", acme / "north/site.toml")
    with pytest.raises(FedidsError, match="would lie in the folder"):
        back_up(acme, acme / "backup.tar.gz")
    with pytest.raises(FedidsError, match="holds no party"):
        back_up(tmp_path, tmp_path.parent / "backup.tar.gz")
    assert files_in(acme) == before
    with closing(sqlite3.connect(acme / "core/ledger.sqlite")) as db:
        db.executescript("PRAGMA writable_schema = ON; UPDATE sqlite_schema SET rootpage = 3")
    with pytest.raises(FedidsError, match=r"ledger\.sqlite cannot be copied"):
        back_up(acme, tmp_path / "backup.tar.gz")
    assert [path.name for path in tmp_path.iterdir()] == ["acme"]


@pytest.fixture(scope="module")
def archive(original):
    return packed(original / "core")


@pytest.mark.slow
@given(place=st.floats(0, 1), cut=st.booleans())
def test_a_changed_or_cut_archive_leaves_nothing_behind(archive, tmp_path_factory, place, cut):
    at = 10 + int(place * (len(archive) - 11))  # after gzip's header, which no checksum covers
    damaged = archive[:at] if cut else archive[:at] + bytes([archive[at] ^ 0xFF]) + archive[at + 1 :]
    parent = tmp_path_factory.mktemp("damaged")
    with pytest.raises(FedidsError):
        restore(io.BytesIO(damaged), parent / "back")
    assert list(parent.iterdir()) == []


@pytest.mark.parametrize(
    "members",
    [
        [("../outside", tarfile.REGTYPE, "")],
        [("{parent}/outside", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "../.."), ("link/outside", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{parent}")],
        [("link", tarfile.LNKTYPE, "{parent}/outside")],
        [("pipe", tarfile.FIFOTYPE, "")],
        [("twice", tarfile.REGTYPE, "")] * 2,
    ],
)
def test_an_archive_that_reaches_out_of_its_folder_is_refused(tmp_path, members):
    manifest = Manifest(made=datetime.now(UTC)).to_bytes()
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
        for name, kind, target in [(MANIFEST_FILE, tarfile.REGTYPE, ""), *members]:
            member = tarfile.TarInfo(name.format(parent=tmp_path))
            member.type, member.linkname = kind, target.format(parent=tmp_path)
            member.size = len(manifest) * member.isfile()
            tar.addfile(member, io.BytesIO(manifest))
    with pytest.raises(FedidsError, match="Nothing was restored"):
        restore(io.BytesIO(gzip.compress(stream.getvalue())), tmp_path / "back")
    assert list(tmp_path.iterdir()) == []
