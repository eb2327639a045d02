"""What Triton needs to compile a kernel. Each thing is looked for as Triton does it, and Triton is never imported."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tileway.routing import variables

Capability = tuple[int, int]

_PTXAS_SECONDS = 10


class Ptxas(NamedTuple):
    """An assembler, the variable that replaces it, and the chips that it knows."""

    path: str
    variable: str
    chips: frozenset[Capability]

    def problem(self, capability: Capability) -> str:
        major, minor = capability
        return (
            f"Triton's ptxas ({self.path}) does not know sm{major}{minor}. "
            f"Upgrade torch, which brings a newer Triton, or set {self.variable} to a ptxas that knows it"
        )


def problems() -> tuple[str, ...]:
    """Why Triton cannot run on this machine, whatever the chip, each with its fix."""
    found = [] if _triton_folder() else ["Triton is not installed. Install the version that your torch asks for"]
    if not variables.triton_interprets():
        found += filter(None, (_compiler_problem(), _header_problem(), _cache_problem()))
    return tuple(found)


def outdated_ptxas(capability: Capability) -> Ptxas | None:
    """The ptxas that Triton would run for a chip, if it says that it does not know that chip."""
    folder = _triton_folder()
    if folder is None or variables.triton_interprets():
        return None
    # From 3.6 on, Triton brings a second, newer ptxas. Some releases use it for Hopper too, which both of them know.
    bundled, variable = folder / "backends/nvidia/bin/ptxas-blackwell", "TRITON_PTXAS_BLACKWELL_PATH"
    if capability < (10, 0) or not bundled.exists():
        bundled, variable = bundled.with_name("ptxas"), "TRITON_PTXAS_PATH"
    for path in (variables.get(variable), str(bundled)):  # Triton, too, passes over one that does not run.
        if path and (chips := _chips_of(path)):
            return None if capability in chips else Ptxas(path, variable, chips)
    return None


@cache
def _chips_of(ptxas: str) -> frozenset[Capability]:
    """The values that a ptxas allows for `--gpu-name`, or none if it does not run."""
    try:
        usage = subprocess.run(
            [ptxas, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PTXAS_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return frozenset()
    return frozenset((int(major), int(minor)) for major, minor in re.findall(rb"'sm_(\d+)(\d)[af]?'", usage))


def _triton_folder() -> Path | None:
    try:
        spec = find_spec("triton")
    except (ImportError, ValueError):
        return None
    # A stray folder named triton, such as an uninstall leaves behind, is found too, but has no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def _compiler_problem() -> str | None:
    compiler = variables.get("CC")  # A CC that is set is used, even when it is wrong.
    if compiler is not None and not shutil.which(compiler):
        return f"Triton needs a C compiler, and CC={compiler!r} is not a program. Correct or unset CC"
    if compiler is None and not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and found none. Install gcc or clang, or set CC"
    return None


def _header_problem() -> str | None:
    # Debian's own scheme names a folder under /usr/local, where Python's headers never are.
    include = sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))
    added = (folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in (variables.get(name) or "").split(os.pathsep))
    if any(os.access(Path(folder, "Python.h"), os.R_OK) for folder in (include, *added) if folder):
        return None
    package = f"python{sysconfig.get_python_version()}-dev"
    return f"Triton needs Python.h, which is not in {include}. Install Python's headers ({package} on Debian or Ubuntu)"


def _cache_problem() -> str | None:
    if variables.get("TRITON_CACHE_MANAGER"):
        return None
    home = variables.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111 (Path's raises if there is no home)
    folder = Path(variables.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    # Triton makes the folders that are missing, so the nearest one that exists decides.
    nearest = next((each for each in (folder, *folder.parents) if os.path.lexists(each)), folder)
    if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir():
        return None
    return f"Triton cannot write its cache, {folder}. Set TRITON_CACHE_DIR to a folder that you can write"
