"""A stand-in for FastVideo's `fastvideo_kernel` package. Importing this module loads neither torch nor FastVideo.

The files in `kernel/` are what `import fastvideo_kernel` finds. They import each other relatively, so they also work
under their own names, beside the real package.
"""

from __future__ import annotations

import os
from collections.abc import MutableMapping
from pathlib import Path

from tileway.integrations.fastvideo import finder

__all__ = ["install", "pass_on"]

STARTUP = Path(__file__).with_name("startup")


def install() -> None:
    """Make `import fastvideo_kernel` resolve to tileway, in this process and in those that it starts from now on.

    Raises:
        RuntimeError: If FastVideo or the real package has been imported already.
    """
    finder.add()
    pass_on(os.environ)


def pass_on(environment: MutableMapping[str, str]) -> None:
    """Edit an environment so that every Python started in it has the stand-in."""
    before = environment.get("PYTHONPATH", "")
    others = [entry for entry in before.split(os.pathsep) if entry != str(STARTUP)] if before else []
    environment["PYTHONPATH"] = os.pathsep.join([str(STARTUP), *others])
