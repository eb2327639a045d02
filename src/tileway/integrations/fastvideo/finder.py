"""The import finder. `startup/sitecustomize.py` loads this file by its path, so it uses the standard library alone."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

PACKAGE = "fastvideo_kernel"
FOLDER = Path(__file__).with_name("kernel")


class Finder:
    """Finds tileway's modules first, whatever `sys.path` holds, and leaves the rest to the real package."""

    is_stand_in = True  # This marks the class, of which a process may hold two copies.

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == PACKAGE:
            from importlib.util import spec_from_file_location

            spec = spec_from_file_location(name, FOLDER / "__init__.py")
            if spec is not None:
                # The real package is located now: as in any import, later changes to sys.path do not count.
                spec.loader_state = _ask_others(name, None)
            return spec
        if not name.startswith(f"{PACKAGE}."):
            return None
        spec = PathFinder.find_spec(name, [str(FOLDER.joinpath(*name.split(".")[1:-1]))]) or real_spec(name)
        # FastVideo probes with `importlib.util.find_spec`, which must answer None. An import is told the reason.
        if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(lacking(name))
        return spec


def add() -> None:
    """Put the finder first in this process."""
    if is_added():
        return
    for name in (PACKAGE, "fastvideo"):  # FastVideo remembers an import that failed, too.
        if name in sys.modules:
            raise RuntimeError(
                f"{name} is already imported: call tileway.integrations.fastvideo.install() before importing "
                "FastVideo, or start the program with `tileway run --fastvideo --`"
            )
    sys.meta_path.insert(0, Finder())


def is_added() -> bool:
    """Whether this process has the stand-in."""
    return any(hasattr(each, "is_stand_in") for each in sys.meta_path)


def real_spec(name: str) -> ModuleSpec | None:
    """Where the real package has this module, if it does. The module's parents must be imported."""
    if name == PACKAGE:
        pinned = getattr(getattr(sys.modules.get(name), "__spec__", None), "loader_state", None)
        return pinned or _ask_others(name, None)
    parent = real_spec(name.rpartition(".")[0])
    folders = parent and parent.submodule_search_locations
    return _ask_others(name, list(folders)) if folders else None


def lacking(name: str) -> str:
    """The message for a name that neither package has."""
    if real_spec(PACKAGE) is None:
        real = "which is not installed: pip install fastvideo-kernel"
    else:
        real = "but the installed release lacks it too"
    return f"tileway stands in for {PACKAGE} and has no {name}. It would come from the real package, {real}"


def _ask_others(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = (each for each in sys.meta_path if hasattr(each, "find_spec") and not hasattr(each, "is_stand_in"))
    return next(filter(None, (each.find_spec(name, path) for each in others)), None)
