"""Samples of the VDN stages. They have no batch axis, so in `SAMPLES` the batch decides the number of frames."""

import torch

from support.routes import DEVICE
from support.sample import Sample
from support.tensors import noise
from tileway import vdn
from tileway.measure.families.vdn_stages import oracle


def _shares(*shape, dtype):
    return torch.rand(shape).to(DEVICE, dtype)


def conv(frames=6, per_frame=11, heads=2, dim=128, dtype=torch.bfloat16, times=1):
    inputs = {"x": noise(frames, per_frame, heads * dim, dtype=dtype, times=times)}
    options = {"weight": noise(heads * dim, 5, dtype=dtype, times=0.4), "heads": heads, "head_dim": dim, "l2norm": True}
    return Sample(vdn.temporal_conv_act, oracle.temporal_conv_act, inputs, options, False)


def silu(frames=6, per_frame=11, heads=2, dim=128, dtype=torch.bfloat16, times=1):
    inputs = {"tokens": noise(frames * per_frame, heads, dim, dtype=dtype, times=times)}
    return Sample(vdn.silu_l2norm, oracle.silu_l2norm, inputs, {"l2norm": True, "per_frame": per_frame}, False)


def prep(frames=6, per_frame=11, heads=2, dim=128, dtype=torch.bfloat16, times=1):
    inputs = {name: noise(frames * per_frame, heads, dim, dtype=dtype, times=times) for name in ("key", "value")}
    inputs["beta"] = _shares(frames * per_frame, heads, dtype=dtype)
    return Sample(
        vdn.frame_stats_prep, oracle.frame_stats_prep, inputs, {"frames": frames, "per_frame": per_frame}, False
    )


def epilogue(frames=6, per_frame=11, heads=2, dim=128, dtype=torch.bfloat16, times=1):
    inputs = {
        "readout": noise(frames, heads, per_frame, dim, dtype=dtype, times=times),
        "gate": _shares(frames * per_frame, heads, dim, dtype=dtype),
    }
    options = {"weight": noise(dim, dtype=dtype), "eps": 1e-6}
    return Sample(vdn.linear_epilogue, oracle.linear_epilogue, inputs, options, False)


def gather(frames=7, heads=2, dim=32, *, chunk=2, radius=1, has_text=True):
    inputs = {name: noise(frames, heads, dim, dim, dtype=torch.float32) for name in ("prefix", "suffix")}
    inputs["alpha"] = 1 - _shares(frames, heads, dim, dtype=torch.float32) / 2
    if has_text:
        inputs["text_state"] = noise(heads, dim, dim, dtype=torch.float32)
    options = {"bounds": vdn.window_bounds(frames, chunk, radius)}
    return Sample(vdn.gather_linear_state, oracle.gather_linear_state, inputs, options, False)


ON_TOKENS = {"temporal_conv_act": conv, "silu_l2norm": silu, "frame_stats_prep": prep, "linear_epilogue": epilogue}


def assert_rounded_once(sample):
    """Each value is float64's, but for its own rounding and fp32's error in the terms that it is summed from."""
    returned, truths = sample(), sample.truth()
    for out, truth in zip(*((x if isinstance(x, tuple) else (x,)) for x in (returned, truths)), strict=True):
        assert out.is_contiguous()
        slack = 1e-6 * truth.abs().max().item()
        torch.testing.assert_close(out.double(), truth, rtol=torch.finfo(out.dtype).eps / 2, atol=slack)


def _by_batch(make):
    return lambda batch=2, heads=2: make(frames=3 * batch, heads=heads)


SAMPLES = {name: _by_batch(make) for name, make in (ON_TOKENS | {"gather_linear_state": gather}).items()}
