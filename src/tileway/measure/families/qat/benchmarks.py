"""The benchmarks of 4-bit attention, their peers, and the targets on an H100."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Workload, bar_and_goal
from tileway.measure.dense import dense_attention
from tileway.measure.families.qat import oracle
from tileway.measure.peers import why_unusable
from tileway.measure.site import has_targets

SAMPLED_ROWS = 64
WRONG = 2e-2  # bf16 errs by about 3e-3, and weights that are not rounded by about 1e-1.


@dataclass(frozen=True)
class Shape:
    """Self-attention on one sample."""

    name: str
    tokens: int
    heads: int
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16

    def noise(self, device: torch.device) -> Tensor:
        """A random activation, stored heads first: every contender can read that in place."""
        return torch.randn(1, self.heads, self.tokens, self.head_dim, dtype=self.dtype, device=device).transpose(1, 2)


VIDEO = Shape("6 heads of 31200", 31_200, 6)
SMALL = Shape("small", 600, 2, head_dim=64, dtype=torch.float64)


_FASTVIDEO_MODULE = "fastvideo_kernel.triton_kernels.attn_qat_train"
_STAND_IN_MODULE = "tileway.integrations.fastvideo.kernel.triton_kernels.attn_qat_train"
# These are the flags that FastVideo trains with, in order: an autograd function's `apply` takes no keywords.
_FASTVIDEO_FLAGS = {
    "use_qat_qkv_backward": True,
    "smooth_k": False,
    "warp_specialize": True,
    "IS_QAT": True,
    "two_level_quant_P": False,
    "fake_quant_P": True,
    "use_high_prec_o": True,
    "smooth_q": False,
    "use_global_sf_P": False,
    "use_global_sf_QKV": False,
}


def _fastvideo(module: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """FastVideo needs contiguous `[batch, heads, seq, dim]` tensors. Ours are views of such, so none is copied."""
    operands = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    out: Tensor = import_module(module).attention(*operands, False, q.shape[3] ** -0.5, *_FASTVIDEO_FLAGS.values())
    return out.transpose(1, 2)


def _copy(x: Tensor) -> Tensor:
    return x.clone()


FASTVIDEO = Peer(
    "FastVideo Attn-QAT",
    partial(_fastvideo, _FASTVIDEO_MODULE),
    why_absent=partial(why_unusable, "fastvideo-kernel", _FASTVIDEO_MODULE),
    caveat="rounds its weights in tiles of 32 keys, except on SM100, and our routes in tiles of 128",
)
STAND_IN = Peer(
    "stand-in default",
    partial(_fastvideo, _STAND_IN_MODULE),
    caveat="is tileway doing FastVideo's arithmetic, as under `tileway run --fastvideo`",
)
COPY = Peer("PyTorch copy", _copy, yardstick=True)


MODES = (Mode.FORWARD, Mode.TRAINING_FORWARD, Mode.BACKWARD)
TARGETS = (
    *bar_and_goal("cubin", Mode.TRAINING_FORWARD, 4.5, 6.0, (FASTVIDEO.name,)),
    *bar_and_goal("cubin", Mode.BACKWARD, 2.7, 3.5, (FASTVIDEO.name,)),
)


def qat_attention(device: torch.device) -> list[Benchmark]:
    """The call that video models train with. Its time includes the rounding of q, k and v."""
    if device.type != "cuda":
        return [Benchmark(SMALL.name, "independent", partial(_attention, SMALL), [dense_attention(device)], MODES)]
    targets = TARGETS if has_targets(device) else ()
    peers = [FASTVIDEO, STAND_IN, dense_attention(device)]
    return [Benchmark(VIDEO.name, "independent", partial(_attention, VIDEO), peers, MODES, targets)]


def nvfp4_fake_quantize(device: torch.device) -> list[Benchmark]:
    """One of attention's operands, beside a copy, which moves as many bytes."""
    shape = VIDEO if device.type == "cuda" else SMALL
    return [Benchmark(shape.name, "independent", partial(_quantize, shape), [COPY])]


def _attention(shape: Shape, device: torch.device) -> Workload:
    q, k, v = (shape.noise(device) for _ in range(3))
    sampled = q[:, -SAMPLED_ROWS:, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double()
    # FastVideo walks the keys 32 at a time on most chips, which is no less right.
    truths = [oracle.qat_attention(*sampled, kv_tile=kv_tile, return_lse=True)[0] for kv_tile in (128, 32)]

    def check(out: Tensor) -> Deviation:
        deviations = (against_truth("out", out[:, -SAMPLED_ROWS:, -1:], truth, WRONG) for truth in truths)
        return min(deviations, key=lambda deviation: deviation.error)

    return Workload({"q": q, "k": k, "v": v}, tileway.qat_attention, check, flops=4.0 * q.numel() * shape.tokens)


def _quantize(shape: Shape, device: torch.device) -> Workload:
    x = shape.noise(device).contiguous()
    check = partial(against_truth, "out", truth=oracle.nvfp4_fake_quantize(x), limit=0)
    return Workload({"x": x}, tileway.nvfp4_fake_quantize, check, moved_bytes=2 * x.nbytes)
