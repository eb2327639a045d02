"""Samples of `attention`. The defaults are small and ragged, and share their Triton kernels."""

import math

import torch

import tileway
from support.sample import Sample
from support.tensors import coins, noise
from tileway.measure.families.attention import oracle


def dense(queries=70, keys=150, *, batch=2, heads=(4, 2), dim=64, dtype=torch.bfloat16, **options):
    """A call of `attention`. `heads` are those of the queries and of the keys."""
    q = noise(batch, queries, heads[0], dim, dtype=dtype)
    k, v = (noise(batch, keys, heads[1], dim, dtype=dtype) for _ in range(2))
    return Sample(tileway.attention, oracle.attention, {"q": q, "k": k, "v": v}, options, False)


def behind(key_mask, sample, stale=math.nan):
    """The same call under a key mask, with `stale` in the keys and values that it hides."""
    k, v = (sample.inputs[name].masked_fill(~key_mask[:, :, None, None], stale) for name in "kv")
    return sample.given(k=k, v=v, key_mask=key_mask)


def masked(queries=70, keys=150, *, batch=2, stale=math.nan, **options):
    """A call in which each sample has a random key mask of its own."""
    key_mask = coins(batch, keys, chance=0.7)
    key_mask[:, keys // 2] = True
    return behind(key_mask, dense(queries, keys, batch=batch, **options), stale)


def sparse(queries=330, keys=None, *, make=dense, sparsity=0.7, **options):
    """A call of `dense` or `masked` with `sparsity`, by default of self-attention. `support.sparsity` judges it."""
    return make(queries, queries if keys is None else keys, sparsity=sparsity, **options)


def sparse_with_everything(batch=2, heads=2):
    return sparse(make=masked, batch=batch, heads=(2 * heads, heads), stale=100, prefix=40, suffix=30)


# The hidden keys are finite here, since an expanded batch would show those of the first sample to the others.
SAMPLES = {"attention": lambda batch=2, heads=2: masked(batch=batch, heads=(2 * heads, heads), stale=100)}
OF_LENGTH = {"attention": lambda n: masked(13 * n + 5, 16 * n + n % 3)}
LARGE = {"attention": lambda: masked(5000, 4100, batch=1, heads=(8, 2), dim=128)}
