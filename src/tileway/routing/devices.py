"""Chips: the ones in this machine, and the ones that a user names."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tileway.routing.decision import RouteError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Chip:
    """What a call runs on.

    `arch` is "sm90" and the like for an NVIDIA GPU, which alone has a `capability`. Otherwise it is "rocm" or
    torch's device type. A `planned` chip was named by the user, so no driver is asked about it.
    """

    arch: str
    capability: tuple[int, int] | None = None
    planned: bool = False


@dataclass(frozen=True)
class Gpu:
    """A GPU that torch can see. `memory` is in bytes."""

    index: int
    name: str
    chip: Chip
    memory: int


def parse_arch(text: str | int | float) -> Chip:
    """The chip for "cpu", "sm90", "sm_90", "90", "9.0" or a cubin's "sm90a", in any letter case."""
    spelling = str(text).strip().lower()
    if spelling == "cpu":
        return Chip("cpu", planned=True)
    match = re.fullmatch(r"(?:sm[_-]?)?([1-9][0-9]?)\.?([0-9])[af]?", spelling)
    # "10" and "12" are more likely a major version than the chips of 2006, and are not guessed at.
    if match is None or int(match[1]) < 2:
        raise RouteError(
            f"unknown arch {text!r}: expected cpu, sm80, sm90, sm100, sm120 or another compute capability, "
            "spelled like sm90, sm_90, 90 or 9.0"
        )
    return Chip(f"sm{match[1]}{match[2]}", (int(match[1]), int(match[2])), planned=True)


def chip_of(device: torch.device) -> Chip:
    """The chip behind a torch device."""
    import torch

    if device.type != "cuda":
        return Chip(device.type)
    if torch.version.hip:
        return Chip("rocm")
    major, minor = torch.cuda.get_device_capability(device)
    return Chip(f"sm{major}{minor}", (major, minor))


def model_of(device: torch.device) -> str:
    """A GPU's model, such as "NVIDIA H100 80GB HBM3"."""
    import torch

    return torch.cuda.get_device_name(device)


def major_of(device: torch.device) -> int:
    """The generation whose Triton schedules a device runs. The interpreter runs Hopper's."""
    return (chip_of(device).capability or (9, 0))[0]


def visible_gpus() -> list[Gpu]:
    """The GPUs that torch can use, in its order."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        Gpu(index, properties.name, chip_of(torch.device("cuda", index)), properties.total_memory)
        for index, properties in enumerate(map(torch.cuda.get_device_properties, range(count)))
    ]
