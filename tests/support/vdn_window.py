"""Samples of window attention. The defaults are small and ragged, and every route takes them."""

import math

import torch

from support.sample import Sample
from support.tensors import noise
from tileway import vdn
from tileway.measure.families.vdn_window import oracle


def window(grid=(6, 3, 5), prefix=7, *, batch=1, heads=2, dim=128, dtype=torch.bfloat16, times=1, **options):
    """A call of `window_attention`. `times` enlarges q and k."""
    shape = batch, math.prod(grid) + (prefix if isinstance(prefix, int) else sum(prefix)), heads, dim
    inputs = {name: noise(*shape, dtype=dtype, times=factor) for name, factor in (("q", times), ("k", times), ("v", 1))}
    options = {"grid": grid, "prefix": prefix, "chunk": 2} | options
    return Sample(vdn.window_attention, oracle.window_attention, inputs, options)


SAMPLES = {"window_attention": lambda batch=2, heads=2: window((4, 3, 5), 0, batch=batch, heads=heads, radius=0)}
OF_LENGTH = {"window_attention": lambda n: window((n + 3, 3, 5), n + 1, heads=1, dim=64)}
