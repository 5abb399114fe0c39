"""The folders that tests read: the checkout, the examples of stored formats, and the real data."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests/stored"
SHARED = ROOT.parent / "shared"
