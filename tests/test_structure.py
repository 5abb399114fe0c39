"""Rules that hold for the whole tree."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/fedids"
LAYERS = (
    *("core", "flows", "features", "models", "secagg", "learning", "defence", "ledger", "federation"),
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


def test_links_between_pages_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []
