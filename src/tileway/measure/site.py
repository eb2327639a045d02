"""Where measurements run: the device, and the routes that it is meant to serve."""

from __future__ import annotations

from typing import Any

import torch

from tileway.routing import Operation, Route, devices, machine, variables


def default_device() -> torch.device:
    """The current GPU, or the CPU if there is none. It starts no CUDA context."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    """Such as "NVIDIA H100 80GB HBM3", or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_targets(device: torch.device) -> bool:
    """Whether this is the GPU that the benchmarks' targets are set for."""
    return "H100" in device_name(device)


def sort_routes(operation: Operation[Any], device: torch.device) -> tuple[list[Route[Any]], dict[str, str]]:
    """The routes that should work on a device, and why each of the others is not meant to.

    A route with a damaged cubin or too old a driver is among the first, so that it fails where people look.
    Triton's interpreter does not count as a way to run: it gets bf16 wrong.
    """
    chip = devices.chip_of(device)
    limits = {
        route: machine.lacks(route.on(chip), chip, False, variables.snapshot()).limits for route in operation.routes
    }
    expected = [route for route, reasons in limits.items() if not reasons]
    return expected, {route.name: "; ".join(reasons) for route, reasons in limits.items() if reasons}
