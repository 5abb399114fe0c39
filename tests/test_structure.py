"""Rules that hold for the whole tree."""

import ast
import re
import subprocess
import sys
import tomllib

from tests.paths import ROOT

SOURCE = ROOT / "src/fedids"
LAYERS = (
    *(
        "core",
        "flows",
        "listening",
        "features",
        "models",
        "secagg",
        "learning",
        "defence",
        "ledger",
        "federation",
    ),
    # `detection.run` is the documented entry that joins detection to its outputs.
    *(
        "detection",
        "labelling",
        "outputs",
        "detection.run",
        "intelligence",
        "deployment",
        "datasets",
        "simulation",
    ),
    *("reports", "api", "__init__", "console", "cli", "__main__"),
)


def layer(module):
    parts = module.split(".")
    return LAYERS.index(".".join(parts[:2]) if ".".join(parts[:2]) in LAYERS else parts[0])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_those_below_it():
    upward = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for path in SOURCE.rglob("*.py")
        for name in imports(path)
        if name.startswith("fedids.")
        and layer(name.removeprefix("fedids.")) > layer(".".join(path.relative_to(SOURCE).parts))
    ]
    assert upward == []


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


def test_links_between_pages_lead_somewhere():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())
        if not leads_somewhere(page, target, anchor)
    ]
    assert broken == []
