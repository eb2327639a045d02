"""Names that tileway lacks, taken from the real package when they are first used."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from tileway.integrations.fastvideo import finder


def borrower(module: str, homes: Mapping[str, Collection[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`. `homes` lists the names by the real package's module that defines them."""

    def borrow(name: str) -> Any:
        home = next((home for home, names in homes.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        real = _real_module(f"{finder.PACKAGE}.{home}") if module.startswith(finder.PACKAGE) else None
        if not hasattr(real, name):
            raise ImportError(finder.lacking(name))
        return getattr(real, name)

    return borrow


def _real_module(name: str) -> ModuleType | None:
    """A real module that ours hides runs under another name. What it imports from the package is still ours."""
    real, alias = finder.real_spec(name), f"{name}_of_fastvideo"
    if real is None:
        return None
    module = import_module(name)
    if module.__file__ == real.origin:
        return module
    if alias not in sys.modules:
        spec = spec_from_file_location(alias, real.origin)
        if spec is None or spec.loader is None:
            return None
        sys.modules[alias] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return sys.modules[alias]
