"""`tileway bench diffusers`: one denoising step of a model with random weights, on tileway and on its own attention."""

from __future__ import annotations

from importlib.util import find_spec

import torch

from tileway.integrations.diffusers import host
from tileway.measure.cases import Benchmark
from tileway.measure.suites import Suite
from tileway.measure.suites.diffusers import attention, vsa


def _benchmarks(device: torch.device) -> list[Benchmark]:
    return [*vsa.benchmarks(device), *attention.benchmarks(device)]


def _why_absent() -> str:
    return "" if find_spec("diffusers") else f"diffusers is not installed: {host.INSTALL}"


SUITE = Suite(("vsa", "attention"), _benchmarks, _why_absent)
