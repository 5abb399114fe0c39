"""Rules that hold for the whole tree."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/fedids"
LAYERS = (
    *("errors", "text", "machine", "storage"),
    *("flows", "features", "models", "learning", "trust", "federation"),
    *("detection", "intelligence", "deployment", "experiments", "reports", "api", "__init__", "console"),
    *("cli", "__main__"),
)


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
        and LAYERS.index(name.split(".")[1])
        > LAYERS.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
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
