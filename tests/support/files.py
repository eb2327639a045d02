"""Finds the checkout's files, so that a test cannot pass on nothing after they have moved."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


def files(folder, pattern):
    found = sorted(folder.glob(pattern))
    assert found, f"nothing in {folder} matches {pattern}"
    return found
