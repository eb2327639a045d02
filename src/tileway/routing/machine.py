"""What a route needs from the machine, whatever the call: a chip, its cubins, a driver, Triton and a compiler."""

from __future__ import annotations

import shutil
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from tileway.routing import variables
from tileway.routing.devices import Chip
from tileway.routing.operation import Implementation
from tileway.runtime import manifest


class Lacks(NamedTuple):
    """Why a route cannot run here. `limits` are by design; `faults` mean that the installation is broken."""

    limits: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()


# Cached because a new shape should not cost a checksum of every cubin. `environment` is only part of the key.
@lru_cache(maxsize=1024)
def lacks(implementation: Implementation[Any], chip: Chip, is_forced: bool, environment: variables.Snapshot) -> Lacks:
    """What keeps an implementation off a chip, short of loading its cubins."""
    if not implementation.cubins and not implementation.triton:
        return Lacks()
    if chip.arch == "cpu" and not implementation.cubins:
        if is_forced and variables.triton_interprets():
            return Lacks(triton_problems())
        return Lacks(("needs a CUDA GPU, got CPU tensors (taken only when forced, under TRITON_INTERPRET=1)",))
    if chip.arch == "rocm":
        return Lacks(("needs an NVIDIA GPU, but this torch is built for ROCm",))
    if chip.capability is None:
        return Lacks((f"needs a CUDA GPU, got {chip.arch.upper()} tensors",))
    if chip.capability < (8, 0):
        return Lacks((f"needs sm80 or newer, got {chip.arch}",))
    limits, faults = _cubin_lacks(implementation.cubins, chip, chip.capability) if implementation.cubins else Lacks()
    return Lacks(limits + (triton_problems() if implementation.triton else ()), faults)


@lru_cache(maxsize=1024)
def load_faults(implementation: Implementation[Any], chip: Chip) -> tuple[str, ...]:
    """Loads the cubins of a route that is about to be chosen, and says what the driver refused."""
    if not implementation.cubins or chip.planned or chip.capability is None:
        return ()
    from tileway.runtime import kernel

    faults = []
    for name in implementation.cubins:
        try:
            kernel.load(name, chip.capability)
        except manifest.CubinError as error:
            faults.append(str(error))
    return tuple(faults)


def triton_problems() -> tuple[str, ...]:
    """Why Triton cannot run on this machine, each with its fix. It never imports Triton."""
    problems = []
    if not _triton_installed():
        problems.append("Triton is not installed. Install the version that your torch asks for")
    if not variables.triton_interprets():
        # The same search as triton/runtime/build.py: a CC that is set is used, even when it is wrong.
        compiler = variables.get("CC")
        if compiler is not None and not shutil.which(compiler):
            problems.append(f"Triton needs a C compiler, and CC={compiler!r} is not a program. Correct or unset CC")
        elif compiler is None and not (shutil.which("gcc") or shutil.which("clang")):
            problems.append("Triton needs a C compiler, and found none. Install gcc or clang, or set CC")
    return tuple(problems)


def _triton_installed() -> bool:
    try:
        spec = find_spec("triton")
    except (ImportError, ValueError):
        return False
    # A stray folder named triton, such as an uninstall leaves behind, is found too, but has no origin.
    return spec is not None and spec.origin is not None


def _cubin_lacks(names: tuple[str, ...], chip: Chip, capability: tuple[int, int]) -> Lacks:
    try:
        found = {name: manifest.find(name, capability) for name in names}
        built = {entry.name for entry in manifest.entries()}
    except manifest.CubinError as error:
        return Lacks(faults=(str(error),))
    if absent := [name for name, entry in found.items() if entry is None and name in built]:
        return Lacks(limits=(f"no cubin of {', '.join(absent)} is built for {chip.arch}",))
    faults = []
    for name, entry in found.items():
        try:
            if entry is None:
                raise manifest.unlisted(name)
            entry.read()
        except manifest.CubinError as error:
            faults.append(str(error))
    if not chip.planned:
        from tileway.runtime import driver

        try:
            manifest.check_driver(driver.cuda_version())
        except manifest.CubinError as error:
            faults.append(str(error))
    return Lacks(faults=tuple(faults))
