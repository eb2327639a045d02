"""What the benchmarks of this family are timed against, beside dense attention."""

from __future__ import annotations

from importlib import import_module

from torch import Tensor

from tileway.measure.cases import Peer

_MODULE = "fastvideo_kernel.triton_kernels.attn_qat_train"
# In the order of its positional arguments: it is an autograd function's `apply`, which takes no keywords.
_IN_TRAINING = {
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


def _fastvideo(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It needs contiguous `[batch, heads, seq, dim]` tensors. The benchmark's are views of such, so none is copied."""
    operands = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    out: Tensor = import_module(_MODULE).attention(*operands, False, q.shape[3] ** -0.5, *_IN_TRAINING.values())
    return out.transpose(1, 2)


def _why_absent() -> str:
    try:
        import_module(_MODULE)
    except Exception as error:  # noqa: BLE001 (another package's import can fail in any way)
        return f"fastvideo-kernel cannot be used: {error}"
    return ""


def _copy(x: Tensor) -> Tensor:
    return x.clone()


FASTVIDEO = Peer("FastVideo Attn-QAT", _fastvideo, why_absent=_why_absent)
COPY = Peer("PyTorch copy", _copy, yardstick=True)
