"""Samples of the QAT family. The defaults are small and ragged, and every route takes them."""

from functools import partial

import torch

import tileway
from support.sample import Sample
from support.tensors import noise
from tileway.measure.accuracy import against_limits, assert_accurate
from tileway.measure.families.qat import oracle
from tileway.measure.families.qat.smoke import LIMITS


def attention(queries=70, keys=None, *, batch=1, heads=2, dim=128, dtype=torch.bfloat16, times=1, **options):
    """A call of `qat_attention`, with as many keys as queries unless told otherwise. `times` enlarges q and k."""
    keys = queries if keys is None else keys
    sizes = {"q": (queries, times), "k": (keys, times), "v": (keys, 1)}
    inputs = {name: noise(batch, n, heads, dim, dtype=dtype, times=factor) for name, (n, factor) in sizes.items()}
    return Sample(tileway.qat_attention, oracle.qat_attention, inputs, options | {"return_lse": True})


def large():
    """Enough to fill the GPU several times over."""
    return attention(4200, batch=2, heads=6)


def quantization(*shape, dtype=torch.bfloat16):
    return Sample(tileway.nvfp4_fake_quantize, oracle.nvfp4_fake_quantize, {"x": noise(*shape, dtype=dtype)}, {})


def assert_within_limits(sample, *, backward=True):
    """Holds attention to the family's fixed limits, which are tighter than the accuracy rule."""

    def on_cpu(**inputs):
        """Keeps cuBLAS, whose kernels the sanitizer would check too, out of the run."""
        return sample.plain(**{name: x.cpu() for name, x in inputs.items()}, **sample.options)

    ours = partial(sample.function, **sample.options)
    assert_accurate(against_limits(ours, on_cpu, sample.inputs, LIMITS, backward=backward))


SAMPLES = {
    "qat_attention": lambda batch=2, heads=2: attention(50, batch=batch, heads=heads),
    "nvfp4_fake_quantize": lambda batch=2, heads=2: quantization(batch, 37, heads, 64),
}

# A sample for each `n`, whose lengths grow with it.
OF_LENGTH = {
    "qat_attention": lambda n: attention(8 * n, 15 * n + 1),
    "nvfp4_fake_quantize": lambda n: quantization(1, n, 2, 64),
}

LARGE = {"qat_attention": large}
