"""What a route needs from the machine, whatever the call: a chip, its cubins, a driver, Triton and its tools."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tileway.routing import toolchain, variables
from tileway.routing.devices import Chip
from tileway.routing.operation import Implementation
from tileway.runtime import manifest

if TYPE_CHECKING:
    import torch


class Lacks(NamedTuple):
    """Why a route cannot run here. `limits` are by design; `faults` mean that the installation is broken.

    `notes` do not keep the route from being chosen.
    """

    limits: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


# Cached because a new shape should not cost a checksum of every cubin. `environment` is only part of the key.
@lru_cache(maxsize=1024)
def lacks(implementation: Implementation[Any], chip: Chip, is_forced: bool, environment: variables.Snapshot) -> Lacks:
    """What keeps an implementation off a chip, short of loading its cubins."""
    if not implementation.cubins and not implementation.triton:
        return Lacks()
    if chip.arch == "cpu" and not implementation.cubins:
        if is_forced and variables.triton_interprets():
            return Lacks(toolchain.problems())
        return Lacks(("needs a CUDA GPU, got CPU tensors (taken only when forced, under TRITON_INTERPRET=1)",))
    if chip.arch == "rocm":
        return Lacks(("needs an NVIDIA GPU, but this torch is built for ROCm",))
    if chip.capability is None:
        return Lacks((f"needs a CUDA GPU, got {chip.arch.upper()} tensors",))
    if chip.capability < (8, 0):
        return Lacks((f"needs sm80 or newer, got {chip.arch}",))
    cubins = _cubin_lacks(implementation.cubins, chip, chip.capability) if implementation.cubins else Lacks()
    triton = _triton_lacks(chip, chip.capability) if implementation.triton else Lacks()
    return Lacks(cubins.limits + triton.limits, cubins.faults, triton.notes)


@lru_cache(maxsize=1024)
def load_faults(implementation: Implementation[Any], chip: Chip, device: torch.device | None) -> tuple[str, ...]:
    """Loads the cubins of a route that is about to be chosen on a device, and says what the driver refused."""
    if not implementation.cubins or device is None or chip.capability is None:
        return ()
    from tileway.runtime import kernel

    faults = []
    for name in implementation.cubins:
        try:
            kernel.probe(name, device)
        except manifest.CubinError as error:
            faults.append(str(error))
    return tuple(faults)


def _triton_lacks(chip: Chip, capability: tuple[int, int]) -> Lacks:
    limits, ptxas = toolchain.problems(), toolchain.outdated_ptxas(capability)
    if ptxas is None:
        return Lacks(limits)
    # Whoever plans for a generation that is still to come will have the Triton of its day.
    if chip.planned and capability[0] > max(ptxas.chips)[0]:
        return Lacks(limits, notes=(f"this needs a later Triton: {ptxas.problem(capability)}",))
    return Lacks((*limits, ptxas.problem(capability)))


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
