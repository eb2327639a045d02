"""Registers the torch operators as soon as both tileway and torch are imported, in either order.

A saved `torch.export` program can then be loaded with no call before it, and threads never import the families at the
same time. Importing tileway alone loads no torch, so that `tileway --help` is quick and works without it.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def load_with_torch() -> None:
    if sys.modules.get("torch"):
        import_module("tileway.ops")
    elif not any(isinstance(finder, _AfterTorch) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterTorch())


class _AfterTorch(MetaPathFinder):
    """Finds torch as the other finders would, and adds a step to its loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or _is_below_the_operators():
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenOperators(spec.loader)
        return spec


class _ThenOperators(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if "tileway.ops" not in sys.modules:  # Otherwise another thread is importing it, and waits for torch.
            import_module("tileway.ops")


def _is_below_the_operators() -> bool:
    """Whether a module that the operators need is importing torch. It is half made, and they would need it whole."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(("tileway.runtime.", "tileway.kernels_triton.")) for module in modules)
