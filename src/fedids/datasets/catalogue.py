"""Lists the public data sets with their terms, finds them on disk, and downloads them."""

import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import httpx
import platformdirs
import pooch

from fedids.core.errors import FedidsError

_LARGEST_DOWNLOAD = 2 << 30
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class File:
    name: str
    sha256: str
    addresses: tuple[str, ...]
    is_test: bool = False


@dataclass(frozen=True)
class DataSet:
    name: str
    summary: str
    page: str
    citation: str
    terms: str
    files: tuple[File, ...] = ()
    """This is empty if the authors offer no direct download."""
    copies: tuple[str, ...] = ()
    """These patterns match the unpacked set, or part of it.

    They are tried in order if its `files` are absent.
    """


@dataclass(frozen=True)
class Found:
    paths: tuple[Path, ...]
    test: Path | None
    """This is the official test partition, if it is among the paths."""
    complete: bool
    """This says whether every official file is there by name.

    If not, figures must say that they come from a subset.
    """


def _kdd(name: str, sha256: str, is_test: bool) -> File:
    folders = (
        "jmnwong/NSL-KDD-Dataset/9d544d0eb9b87d7e2f43ff65733bdb644631d12f",
        "defcom17/NSL_KDD/27bbbdf5c5cccf9970b8b6037a0f19dc09c5a0a9",
    )
    addresses = tuple(f"https://raw.githubusercontent.com/{f}/{urllib.parse.quote(name)}" for f in folders)
    return File(name, sha256, addresses, is_test)


def _unsw_partition(name: str, sha256: str, is_test: bool) -> File:
    folder = "Nir-J/ML-Projects/44bbd02b9e70f74dd915218d5eb702f125341ffc/UNSW-Network_Packet_Classification"
    return File(name, sha256, (f"https://raw.githubusercontent.com/{folder}/{name}",), is_test)


def _unsw_part(number: int, sha256: str) -> File:
    name = f"UNSW-NB15_{number}.csv"
    return File(name, sha256, (f"https://zenodo.org/api/records/10140548/files/{name}/content",))


_WITH_CITATION = "may be redistributed with the citation"
_UNSW = (
    "https://research.unsw.edu.au/projects/unsw-nb15-dataset",
    "Moustafa and Slay, MilCIS 2015, and the other papers that its page lists",
    "free for academic use; commercial use needs the authors' agreement",
)
_CIC_PAGE = "https://www.unb.ca/cic/datasets/ids-2017.html"
_CIC_PAPER = "Sharafaldin et al., ICISSP 2018"

DATA_SETS = {
    data_set.name: data_set
    for data_set in (
        DataSet(
            "nsl-kdd",
            "NSL-KDD: KDDTrain+ and KDDTest+",
            "https://www.unb.ca/cic/datasets/nsl.html",
            "Tavallaee et al., CISDA 2009",
            _WITH_CITATION,
            (
                _kdd(
                    "KDDTrain+.txt", "1b86d2f957b33082081bba410fe129b475efebcc13c9014c3f447c8271aadf95", False
                ),
                _kdd(
                    "KDDTest+.txt", "fa46b0935342616aa83b7c2578db355b6a7aaabbc492248172c7a1e8b7ab8f84", True
                ),
            ),
        ),
        DataSet(
            "unsw-nb15",
            "UNSW-NB15: the training and testing partitions",
            *_UNSW,
            (
                _unsw_partition(
                    "UNSW_NB15_training-set.csv",
                    "bec7dd5ec88dc2a0ccc7a07879d338395ed7421750f675fd0339e07dfe0648fa",
                    False,
                ),
                _unsw_partition(
                    "UNSW_NB15_testing-set.csv",
                    "734fe6642edf758f7c94d7d9149426b49d202fe8e7bf0bef47392489c3c0a559",
                    True,
                ),
            ),
        ),
        DataSet(
            "unsw-nb15-full",
            "UNSW-NB15: all four files, with addresses and times",
            *_UNSW,
            (
                _unsw_part(1, "7d851bbeabd27894ce39c8e78835c73341fc946652fb7743b9eff193b55eb511"),
                _unsw_part(2, "6130ad02873cc6069ae695cf2844f2e8c2e9a9a1b7532dd82ab8f202757cacf8"),
                _unsw_part(3, "ae990a96c3dfcd425ce2801aadb1727a34d5e0ae6d8215dbcdae60dedfaef640"),
                _unsw_part(4, "cdf563692d51d405541dd659ddcdad9fa01f001f05fe9fc4b67f00ca12fbc96a"),
            ),
        ),
        DataSet(
            "cicids2017",
            "CICIDS2017: the eight machine-learning tables (235 MB)",
            _CIC_PAGE,
            _CIC_PAPER,
            _WITH_CITATION,
            (
                File(
                    "MachineLearningCSV.zip",
                    "c3f26274b36c837ccf28ffd2dbf4582941c30b3ee70a635c6e5b2f87c4727928",
                    (
                        "https://huggingface.co/datasets/bencorn/CICIDS2017/resolve/"
                        "811c007f08d693a8a8b4226c197c138391806ce6/csvs/MachineLearningCSV.zip",
                    ),
                ),
            ),
            copies=("machinelearningcve/*.csv", "*.pcap_iscx.csv", "cicids2017*.csv"),
        ),
        DataSet(
            "cicids2017-improved",
            "CICIDS2017, corrected edition",
            _CIC_PAGE,
            f"{_CIC_PAPER}; the corrected edition: Liu et al., CNS 2022",
            _WITH_CITATION,
            copies=("cicids2017[-_]improved/*.csv", "cicids2017[-_]improved.zip"),
        ),
        DataSet(
            "cse-cic-ids2018",
            "CSE-CIC-IDS2018",
            "https://www.unb.ca/cic/datasets/ids-2018.html",
            _CIC_PAPER,
            _WITH_CITATION,
            copies=("*_trafficforml_cicflowmeter.csv", "cse-cic-ids2018/*.csv"),
        ),
        DataSet(
            "netflow-v2",
            "NetFlow v2: four networks with the same columns, a file each",
            "https://staff.itee.uq.edu.au/marius/NIDS_datasets/",
            "Sarhan et al., doi:10.1007/s11036-021-01843-0",
            "research use",
            copies=("nf-*-v2*.csv", "nf-*-v2*.parquet"),
        ),
    )
}

Progress = Callable[[str, int, int | None], None]
"""This is called with a file's name, the bytes so far, and its size if the server tells."""


def cache_folder() -> Path:
    return platformdirs.user_cache_path("fedids") / "data"


def data_set_named(name: str) -> DataSet:
    if name.lower() not in DATA_SETS:
        raise FedidsError(f"there is no data set {name!r}. Choose from: {', '.join(DATA_SETS)}.")
    return DATA_SETS[name.lower()]


def look_for(name: str, data_dir: Path | None = None) -> Found | None:
    """Return the set's files, plain or gzipped, from anywhere under `data_dir` or by default the cache."""
    data_set = data_set_named(name)
    present = sorted(path for path in (data_dir or cache_folder()).absolute().rglob("*") if path.is_file())

    def matching(pattern: str) -> list[Path]:
        # Only one file is kept for each name, so that a copy beside its own archive is not counted twice.
        found: dict[str, Path] = {}
        for path in present:
            tail = "/".join(path.parts[-1 - pattern.count("/") :]).lower().removesuffix(".gz")
            if fnmatchcase(tail, pattern.lower()):
                found.setdefault(tail, path)
        return list(found.values())

    official = {file: paths[0] for file in data_set.files if (paths := matching(file.name))}
    if official:
        test = next((path for file, path in official.items() if file.is_test), None)
        return Found(tuple(official.values()), test, len(official) == len(data_set.files))
    return next((Found(tuple(paths), None, False) for p in data_set.copies if (paths := matching(p))), None)


def find_data_set(name: str, data_dir: Path | None = None) -> Found:
    """Return what `look_for` finds, or raise an error that says how to get the set."""
    if found := look_for(name, data_dir):
        return found
    option = f" --data-dir {data_dir}" if data_dir else ""
    raise FedidsError(
        f"{data_dir or cache_folder()} does not hold {name}. Run: fedids data get {name}{option}"
    )


def download(
    data_set: DataSet,
    data_dir: Path | None = None,
    mirror: str | None = None,
    progress: Progress = lambda name, done, size: None,
) -> list[Path]:
    """Return the set's files, after fetching any that are missing and checking each against its hash."""
    folder = (data_dir or cache_folder()) / data_set.name
    if not data_set.files:
        if found := look_for(data_set.name, data_dir):
            return list(found.paths)
        raise FedidsError(
            f"{data_set.name} has no direct download. Get it through {data_set.page} "
            f"and put its CSV files in {folder}"
        )
    if mirror and urllib.parse.urlsplit(mirror).scheme not in ("http", "https"):
        raise FedidsError(f"the mirror {mirror!r} must be an http:// or https:// address.")
    for file in data_set.files:
        path = folder / file.name
        if not path.exists():
            addresses = (
                (f"{mirror.rstrip('/')}/{urllib.parse.quote(file.name)}",) if mirror else file.addresses
            )
            _fetch_from_any(addresses, file, data_set, path, progress)
            continue
        if pooch.file_hash(str(path)) != file.sha256:
            raise FedidsError(
                f"{path} is not the published file: its SHA-256 should be {file.sha256}. "
                "Move it away, and run this again."
            )
    return [folder / file.name for file in data_set.files]


def _fetch_from_any(
    addresses: tuple[str, ...], file: File, data_set: DataSet, path: Path, progress: Progress
) -> None:
    failures = []
    for address in addresses:
        try:
            return _fetch(address, file, path, progress)
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            failures.append(f"  {address}: {error}")
    lacking = [other.name for other in data_set.files if not path.with_name(other.name).exists()]
    raise FedidsError(
        "\n".join(
            [
                f"could not download {file.name}:",
                *failures,
                f"To do it by hand, get {' and '.join(lacking)} from there or from {data_set.page}, "
                f"put {'them' if len(lacking) > 1 else 'it'} in {path.parent}, and run this again.",
            ]
        )
    )


def _fetch(address: str, file: File, path: Path, progress: Progress) -> None:
    def stream(address: str, draft: str, _: object) -> None:
        with httpx.stream("GET", address, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
            if response.is_error:
                raise ValueError(f"{response.status_code} {response.reason_phrase}")
            size = int(response.headers.get("content-length", 0)) or None
            with Path(draft).open("wb") as out:
                for block in response.iter_bytes():
                    out.write(block)
                    if out.tell() > _LARGEST_DOWNLOAD:
                        raise ValueError("the answer is far larger than the file")
                    progress(file.name, response.num_bytes_downloaded, size)

    pooch.get_logger().setLevel("WARNING")
    pooch.retrieve(address, file.sha256, path.name, path.parent, downloader=stream)
