"""The sampler that FastWan was distilled for. Unlike its neighbours, this module imports diffusers."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from diffusers.configuration_utils import ConfigMixin
from diffusers.schedulers.scheduling_utils import SchedulerMixin, SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from tileway.ops import validate

_TRAIN_STEPS = 1000
_SHIFT = 8.0


class FastWanScheduler(SchedulerMixin, ConfigMixin):  # type: ignore[misc]
    """Each step predicts the clean sample, and all but the last add fresh noise at the next step's level.

    Call the pipeline with `num_inference_steps=3, guidance_scale=1.0`. Wan's pipelines give their scheduler no
    generator, so each video's fresh noise is seeded from its first latents. The pipeline's `generator` then decides the
    whole video.

    Args:
        denoising_steps: The falling timesteps that the checkpoint was distilled for, from 1000 to 1.
        num_train_timesteps: Always 1000. Wan 2.2's pipelines read it from the config.
    """

    order = 1
    init_noise_sigma = 1.0

    def __init__(self, denoising_steps: Sequence[int] = (1000, 757, 522), num_train_timesteps: int = 1000) -> None:
        steps = validate.integers("denoising_steps", denoising_steps, least=1)
        if not steps or steps[0] > _TRAIN_STEPS or any(now <= then for now, then in pairwise(steps)):
            raise ValueError(f"denoising_steps must fall, from at most {_TRAIN_STEPS}, got {steps}")
        if num_train_timesteps != _TRAIN_STEPS:
            raise ValueError(f"num_train_timesteps must be {_TRAIN_STEPS}, as Wan's is, got {num_train_timesteps!r}")
        self.register_to_config(denoising_steps=list(steps), num_train_timesteps=_TRAIN_STEPS)
        self.sigmas = torch.tensor([*map(_sigma, steps), 0.0])
        self.set_timesteps(len(steps))

    def set_timesteps(self, num_inference_steps: int | None = None, device: torch.device | str | None = None) -> None:
        """Starts a video."""
        steps = self.config.denoising_steps
        if num_inference_steps not in (None, len(steps)):
            raise ValueError(
                f"FastWanScheduler has the {len(steps)} steps {steps}, got num_inference_steps={num_inference_steps}: "
                f"call the pipeline with num_inference_steps={len(steps)}, guidance_scale=1.0"
            )
        self.timesteps = torch.tensor(steps, device=device)
        self._generators: list[torch.Generator] = []

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Pipelines call this before their first step. It only starts the noise anew: a timestep names its step."""
        self._generators = []

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        generator: torch.Generator | list[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The next sample, from the flow that the model predicted. A `generator` gives the noise, if there is one."""
        steps = self.config.denoising_steps
        if float(timestep) not in steps:
            raise ValueError(f"timestep must be one of {steps}, got {float(timestep)}")
        index = steps.index(float(timestep))
        if generator is None and (index == 0 or not self._generators):
            self._generators = [torch.Generator().manual_seed(_seed(video)) for video in sample]
        result = sample.float() - _sigma(steps[index]) * model_output.float()
        if index + 1 < len(steps):
            noise = randn_tensor(sample.shape, generator or self._generators, sample.device, torch.float32)
            result = result.lerp(noise, _sigma(steps[index + 1]))
        result = result.to(sample.dtype)
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Each sample at the noise level of its timestep, as video-to-video starts."""
        sigmas = noise.new_tensor([_sigma(each) for each in timesteps.reshape(-1).tolist()])
        return original_samples.to(noise).lerp(noise, sigmas.reshape(-1, *[1] * (noise.dim() - 1)))


def _sigma(timestep: float) -> float:
    """The nearest of the shifted noise levels that the model was trained on: 757 means 0.75676, and not 0.757."""
    levels = (_SHIFT * step / (_TRAIN_STEPS + (_SHIFT - 1) * step) for step in range(1, _TRAIN_STEPS + 1))
    return min(levels, key=lambda level: abs(level * _TRAIN_STEPS - timestep))


def _seed(latents: Tensor) -> int:
    return zlib.crc32(repr(latents.flatten()[:64].tolist()).encode())
