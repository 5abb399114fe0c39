"""Rules that hold for the whole tree."""

import ast
import graphlib
import pkgutil
import re
import subprocess
import sys
import tomllib
from collections import Counter
from functools import cache

import pytest

from tests.paths import ROOT

SOURCE = ROOT / "src/fedids"
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@cache
def imports_of(module):
    """Return the modules of fedids that one imports anywhere, also in a function or only for types."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import, which these tests would miss"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else node.module for name in names)
    return found & MODULES.keys()


@cache
def layers():
    """Return the packages in the order of the manual's table, and then the two entry points."""
    table = (ROOT / "docs/architecture.md").read_text().split("| package |")[1].split("\n\n")[0]
    return [
        *(f"fedids.{name}" for name in re.findall(r"(?m)^\| `([\w.]+)`", table)),
        "fedids",
        "fedids.__main__",
    ]


def layer_of(module):
    while module not in layers():
        module = module.rpartition(".")[0]
        assert module != "fedids", "add the new package to the table in docs/architecture.md"
    return layers().index(module)


@pytest.mark.slow
def test_a_package_imports_only_those_before_it():
    upward = [(one, other) for one in MODULES for other in imports_of(one) if layer_of(other) > layer_of(one)]
    assert upward == []


def test_no_modules_import_one_another_in_a_circle():
    try:
        graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


@pytest.mark.parametrize("tree", ["src/fedids", "tests"])
def test_no_folder_is_too_wide_to_take_in(tree):
    files = Counter(path.parent for path in (ROOT / tree).rglob("*.py") if path.name != "__init__.py")
    assert {folder: count for folder, count in files.items() if count > 22} == {}


def test_each_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert [folder for folder in folders if not (SOURCE / folder).is_dir()] == []


@pytest.mark.slow
def test_no_large_file_is_committed():
    """A benchmark's output that is committed by mistake stays in every clone."""
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True).stdout
    files = [ROOT / name for name in tracked.split("\0")]
    assert [file for file in files if file.is_file() and file.stat().st_size > 2**20] == []


def test_every_module_says_what_it_is_for():
    assert [
        name for name, path in MODULES.items() if not ast.get_docstring(ast.parse(path.read_text()))
    ] == []


@pytest.mark.slow
def test_the_import_paths_in_the_manual_exist():
    packages = "|".join({layer.split(".")[1] for layer in layers()[:-2]})
    text = "\n".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    paths = set(re.findall(rf"\bfedids\.(?:{packages})(?:\.\w+)+", text))
    for module, names in re.findall(r"from (fedids[\w.]*) import ([\w, ]+)", text):
        paths.update(f"{module}.{name.strip()}" for name in names.split(","))
    assert "fedids.detection.run.detect" in paths
    for path in paths:
        pkgutil.resolve_name(path)


def test_help_imports_nothing_heavy():
    script = "import sys, fedids.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "polars", "jax", "pydantic", "cryptography"} & set(loaded)


def test_the_sensor_asks_for_the_same_versions_and_no_training_library():
    whole, sensor = (
        set(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"])
        for folder in (ROOT, ROOT / "sensor")
    )
    assert sensor < whole
    assert not [name for name in sensor if name.startswith(("jax", "optax", "lightgbm", "scipy"))]


@pytest.mark.slow
def test_a_detector_imports_only_what_it_uses(tmp_path):
    script = "import sys, fedids.cli.main as cli\ntry: cli.main()\nfinally: print(*sys.modules)"
    run = ROOT / "tests/stored/run-1"
    arguments = ["detect", run / "mlp.safetensors", "-", "--follow", "--state", tmp_path, "--to", "alerts"]
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], input=(run / "conn.log").read_bytes(), cwd=tmp_path
    )
    assert (tmp_path / "alerts").read_text()
    assert not {"jax", "cryptography", "httpx", "rich", "prometheus_client"} & set(loaded.decode().split())


def leads_somewhere(page, target, anchor):
    linked = page.parent / target if target else page
    if not (anchor and linked.exists()):
        return linked.exists()
    headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_source_files_that_the_manual_names_exist():
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    assert len(named) > 5
    assert [name for name in named if not (SOURCE / name).exists() and not (ROOT / name).exists()] == []


def test_links_between_pages_lead_somewhere():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())
        if not leads_somewhere(page, target, anchor)
    ]
    assert broken == []
