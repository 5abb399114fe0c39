"""Reading the maintained lists that come with the packages `pymispwarninglists` and `publicsuffixlist`."""

import json
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from fedids.core.errors import FedidsError

# MISP's lists of domains that give names to anybody. An entry with a leading dot gives out subdomains.
DYNAMIC_DNS, ABUSED_SITES = "dynamic-dns", "lots-project"


def list_file(name: str) -> Path:
    """Return the file of one of MISP's warning lists. Importing their package would read all of them."""
    package = find_spec("pymispwarninglists")
    if package is None or package.origin is None:
        raise FedidsError("the package pymispwarninglists is missing. Install fedids again.")
    path = Path(package.origin).parent / "data/misp-warninglists/lists" / name / "list.json"
    if not path.is_file():
        raise FedidsError(f"{path} is missing. Install pymispwarninglists again.")
    return path


def warning_list(name: str) -> list[str]:
    """Read the entries of one of MISP's warning lists."""
    path = list_file(name)
    try:
        return list(json.loads(path.read_bytes())["list"])
    except (OSError, ValueError, KeyError) as error:
        raise FedidsError(f"cannot read {path}. Install pymispwarninglists again.") from error


def public_suffix_rules() -> tuple[list[str], list[str]]:
    """Return the Public Suffix List's rules: the registries', and those of platforms that give out names."""
    text = files("publicsuffixlist").joinpath("public_suffix_list.dat").read_text("utf-8")
    registries, platforms = (
        [line.split()[0] for line in part.splitlines() if line.strip() and not line.startswith("//")]
        for part in text.split("===BEGIN PRIVATE DOMAINS===")
    )
    return registries, platforms
