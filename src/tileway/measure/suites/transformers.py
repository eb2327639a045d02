"""`tileway bench transformers`: the decode steps of `generate` on a Llama with random weights, on tileway and on SDPA.

The cache is filled with noise ahead of time, so no prefill is timed. Both sides generate as many tokens, so their
speeds compare as their tokens a second do.
"""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from tileway.integrations.transformers import register
from tileway.integrations.transformers.models import NAME
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Workload, bar_and_goal
from tileway.measure.site import has_targets
from tileway.measure.suites import Suite

SDPA = "SDPA"
HEAD_DIM, GROUP = 128, 4
WRONG = 0.1  # In bf16, two right ways to compute these logits differ by about 0.035 after 16 layers.


@dataclass(frozen=True)
class Run:
    """A call of `generate` that makes `steps` tokens. On a GPU it compiles them if the cache `is_static`."""

    name: str
    batch: int
    cached: int
    steps: int
    layers: int
    is_static: bool = False
    width: int = 2048
    words: int = 32_000
    dtype: torch.dtype = torch.bfloat16


# 16 layers make 1.1B parameters. The compiled model has fewer, since each adds to the time that compiling takes.
DEFAULT = Run("batch 1 default cache", batch=1, cached=1024, steps=32, layers=16)
STATIC = Run("batch 8 static cache compiled", batch=8, cached=8192, steps=64, layers=4, is_static=True)
TARGETS = {DEFAULT: (1.0, 1.1), STATIC: (1.15, 1.5)}

_small = partial(Run, cached=32, steps=3, layers=1, width=512, words=64, dtype=torch.float32)
SMALL = _small("small default cache", batch=1), _small("small static cache", batch=2, is_static=True)


class Generator:
    """One set of weights and of cached tokens, under each attention implementation."""

    def __init__(self, run: Run, device: torch.device) -> None:
        import transformers

        register()
        heads = run.width // HEAD_DIM
        self.run, self.transformers = run, transformers
        self.config = transformers.LlamaConfig(
            vocab_size=run.words,
            hidden_size=run.width,
            intermediate_size=4 * run.width,
            num_hidden_layers=run.layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // GROUP,
            max_position_embeddings=run.cached + run.steps,
            eos_token_id=None,
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=run.dtype).eval()
        self.models = {name: _sharing_weights(model, name) for name in (NAME, "sdpa", "eager")}
        self.cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

        # Attention averages the values. Only large ones leave enough of it in the logits for the check to see.
        noise = partial(torch.randn, run.batch, heads // GROUP, run.cached, HEAD_DIM, dtype=run.dtype, device=device)
        self.states = [(noise(), noise() * run.cached**0.5 / 4) for _ in range(run.layers)]
        room = run.cached + run.steps
        self.static = self._filled(transformers.StaticCache(self.config, room)) if run.is_static else None

    def generate(self, implementation: str, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The logits of each step, `[batch, steps, words]`. The cache holds all of `input_ids` but the last."""
        generated = self.models[implementation].generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=self.run.steps,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
            **{self.cache_name: self._rewound()},
        )
        return torch.stack(generated.logits, 1)

    @torch.no_grad()
    def check(self, logits: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Deviation:
        """Eager attention takes the tokens that were chosen in one pass, since a near-tie could part two loops."""
        tokens = torch.cat([input_ids[:, -1:], logits[:, :-1].argmax(2)], 1)
        mask = torch.cat([attention_mask, torch.ones_like(tokens[:, 1:])], 1)
        positions, cache = mask.cumsum(1)[:, self.run.cached :] - 1, self._filled(self.transformers.DynamicCache())
        truth = self.models["eager"](tokens, attention_mask=mask, position_ids=positions, **{self.cache_name: cache})
        return against_truth("logits", logits, truth.logits, WRONG)

    def _rewound(self) -> Any:
        """A static cache keeps its memory, whose addresses are part of the compiled graph."""
        if self.static is None:
            return self._filled(self.transformers.DynamicCache())
        for layer in self.static.layers:
            layer.cumulative_length.fill_(self.run.cached)
        return self.static

    def _filled(self, cache: Any) -> Any:
        for layer, (k, v) in enumerate(self.states):
            cache.update(k, v, layer)
        return cache


def _sharing_weights(model: Any, implementation: str) -> Any:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    twin.set_attn_implementation(implementation)
    return twin


@lru_cache(maxsize=1)
def _generator(run: Run, device: torch.device) -> Generator:
    return Generator(run, device)


def _generate(run: Run, implementation: str, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    return _generator(run, input_ids.device).generate(implementation, input_ids, attention_mask)


def _prepare(run: Run, device: torch.device) -> Workload:
    """The left padding grows from none in the first sequence to nearly a quarter of the cache in the last."""
    input_ids = torch.randint(run.words, (run.batch, run.cached + 1), device=device)
    padding = torch.arange(run.batch, device=device)[:, None] * (run.cached // (4 * run.batch))
    inputs = {"input_ids": input_ids, "attention_mask": (torch.arange(run.cached + 1, device=device) >= padding).long()}
    return Workload(inputs, partial(_generate, run, NAME), partial(_generator(run, input_ids.device).check, **inputs))


def _benchmarks(device: torch.device) -> list[Benchmark]:
    return [
        Benchmark(
            run.name,
            "random weights",
            partial(_prepare, run),
            [Peer(SDPA, partial(_generate, run, "sdpa"))],
            targets=bar_and_goal("cubin", Mode.FORWARD, *TARGETS[run], (SDPA,)) if has_targets(device) else (),
        )
        for run in (TARGETS if device.type == "cuda" else SMALL)
    ]


def _why_absent() -> str:
    return "" if find_spec("transformers") else 'transformers is not installed: pip install "transformers>=5"'


SUITE = Suite(("decode_attention",), _benchmarks, _why_absent)
