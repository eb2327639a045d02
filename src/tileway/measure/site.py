"""Where measurements run: the device, and the routes that it is meant to serve."""

from __future__ import annotations

from typing import Any

import torch

from tileway.routing import Operation, Route, devices, machine, variables


def default_device() -> torch.device:
    """The first GPU, or the CPU if there is none. It starts no CUDA context."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def device_name(device: torch.device) -> str:
    """Such as "NVIDIA H100 80GB HBM3", or "cpu"."""
    return devices.model_of(device) if device.type == "cuda" else device.type


def has_targets(device: torch.device) -> bool:
    """Whether this is the GPU that the benchmarks' targets are set for."""
    return "H100" in device_name(device)


def sort_routes(operation: Operation[Any], device: torch.device) -> tuple[list[Route[Any]], dict[str, str]]:
    """The routes that should work on a device, and why each of the others is not meant to.

    A route with a damaged cubin or too old a driver is among the first, so that it fails where people look.
    Triton's interpreter does not count as a way to run: it gets bf16 wrong. Nor does a route that only repeats an
    earlier one's implementation on this chip.
    """
    chip = devices.chip_of(device)
    expected: dict[object, Route[Any]] = {}
    others = {}
    for route in operation.routes:
        implementation = route.on(chip)
        if limits := machine.lacks(implementation, chip, False, variables.snapshot()).limits:
            others[route.name] = "; ".join(limits)
        elif (first := expected.setdefault(implementation, route)) is not route:
            others[route.name] = f"on {chip.arch} it is the same as {first.name}"
    return list(expected.values()), others
