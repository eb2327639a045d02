"""Python runs this on starting when its folder is on `PYTHONPATH`: it adds the finder, then runs the file it hides.

Nothing of tileway is imported here. A worker may learn where tileway is only later, and other programs never need it.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _run(spec: ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _later_entries(folder: Path) -> list[str]:
    """Those of `sys.path` after this folder, so that two files like this one cannot run each other for ever."""
    places = [index for index, entry in enumerate(sys.path) if Path(entry).resolve() == folder]
    return sys.path[max(places, default=-1) + 1 :]


if __name__ == "sitecustomize":
    _folder = Path(__file__).parent.resolve()
    _run(spec_from_file_location("_tileway_fastvideo_finder", _folder.with_name("finder.py")))
    sys.modules["_tileway_fastvideo_finder"].add()
    _run(PathFinder.find_spec("sitecustomize", _later_entries(_folder)))
