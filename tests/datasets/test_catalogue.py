import gzip
import hashlib
import socket
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fedids.core.errors import FedidsError
from fedids.datasets.catalogue import DATA_SETS, File, download, find_data_set

CONTENT = b"size,label\n1,0\n" * 9000


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path/served on loopback."""
    (tmp_path / "served").mkdir()
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def small_set(*addresses):
    return replace(
        DATA_SETS["nsl-kdd"], files=(File("a.csv", hashlib.sha256(CONTENT).hexdigest(), addresses),)
    )


def test_a_download_tries_the_next_address_shows_progress_and_is_kept(server, tmp_path):
    (tmp_path / "served/wrong").write_bytes(CONTENT[1:])
    (tmp_path / "served/right").write_bytes(CONTENT)
    data_set, seen = small_set(f"{server}/absent", f"{server}/wrong", f"{server}/right"), []
    (path,) = download(data_set, tmp_path / "data", progress=lambda *step: seen.append(step))
    assert (path.read_bytes(), seen[-1]) == (CONTENT, ("a.csv", len(CONTENT), len(CONTENT)))
    (tmp_path / "served/right").unlink()
    assert download(data_set, tmp_path / "data") == [path]
    path.write_bytes(b"edited")
    with pytest.raises(FedidsError, match="not the published file"):
        download(data_set, tmp_path / "data")
    assert path.read_bytes() == b"edited"


def test_a_wrong_hash_leaves_nothing_behind(server, tmp_path):
    (tmp_path / "served/a.csv").write_bytes(CONTENT[1:])
    with pytest.raises(FedidsError, match="SHA256 hash"):
        download(small_set(), tmp_path / "data", mirror=server)
    assert not list((tmp_path / "data/nsl-kdd").iterdir())


def test_offline_it_says_where_the_files_go(fedids, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mirror = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        message = fedids(
            "data", "get", "nsl-kdd", "--data-dir", tmp_path, "--mirror", mirror, status=2
        ).stderr
    assert "KDDTrain+.txt and KDDTest+.txt" in message
    assert f"put them in {tmp_path / 'nsl-kdd'}" in message


def test_the_real_files_match_the_recorded_hashes(fedids, shared, server, tmp_path):
    for name in ("KDDTrain+.txt", "KDDTest+.txt"):
        (tmp_path / "served" / name).write_bytes(
            gzip.decompress((shared / f"data/nsl-kdd/{name}.gz").read_bytes())
        )
    done = fedids("data", "get", "nsl-kdd", "--data-dir", tmp_path / "data", "--mirror", server)
    assert "Tavallaee" in done.stderr
    assert done.stdout.split() == [str(path) for path in find_data_set("nsl-kdd", tmp_path / "data").paths]
    assert "nsl-kdd (here)" in fedids("data", "list", "--data-dir", tmp_path / "data").stdout


def test_finding_whole_sets_and_parts(tmp_path):
    for name in ("x/KDDTrain+.txt.gz", "x/KDDTrain+.txt", "KDDTest+.txt", "MachineLearningCVE/Monday.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    kdd = find_data_set("nsl-kdd", tmp_path)
    assert (len(kdd.paths), kdd.test, kdd.complete) == (2, tmp_path / "KDDTest+.txt", True)
    assert not find_data_set("cicids2017", tmp_path).complete
    with pytest.raises(FedidsError, match="fedids data get unsw-nb15"):
        find_data_set("unsw-nb15", tmp_path)
