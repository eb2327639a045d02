"""The `cubin` route: launchers of the four vdn_*.cu stage kernels."""

from __future__ import annotations

from ctypes import Structure, c_float, c_int, c_uint32, c_uint64, c_void_p

from torch import Tensor

from tileway.ops.operands import dense, readable
from tileway.runtime.kernel import TYPE_NAMES, Kernel, kernel
from tileway.runtime.replay import Divisor

CHANNELS, PREP_CHANNELS = 8, 4  # to a thread
SILU_ROWS = 2  # to a thread: each kernel's kRows
PREP_ROWS = 2
EPILOGUE_ROWS = 2
RUN = 8  # frames. A run reads four more, but from L2, and short blocks end together: 3% faster than runs of 102


class Operand(Structure):
    """Mirrors `Operand` in vdn_rows.cuh, as `Walk` does its namesake."""

    _fields_ = (("data", c_void_p), *((name, c_uint64) for name in ("frame", "middle", "inner")))


class Walk(Structure):
    _fields_ = (("middle", Divisor), ("inner", Divisor), ("last_row", c_uint32), ("lane_bits", c_int))


class ConvParams(Structure):
    """Mirrors `Params` in vdn_temporal_conv.cu."""

    _fields_ = (
        *((name, Operand) for name in ("x", "out", "weight")),
        *(("walk", Walk), ("runs", Divisor)),
        *((name, c_int) for name in ("frames", "run_frames", "l2norm")),
    )


class SiluParams(Structure):
    """Mirrors `Params` in vdn_silu.cu."""

    _fields_ = (("x", Operand), ("out", Operand), ("walk", Walk), ("l2norm", c_int))


class PrepParams(Structure):
    """Mirrors `Params` in vdn_stats_prep.cu."""

    _fields_ = (
        *((name, Operand) for name in ("key", "value", "beta", "key_copy", "key_fp32", "scaled_key", "scaled_value")),
        ("walk", Walk),
    )


class EpilogueParams(Structure):
    """Mirrors `Params` in vdn_epilogue.cu."""

    _fields_ = (
        *((name, Operand) for name in ("readout", "gate", "out")),
        *(("weight", c_void_p), ("walk", Walk), ("inverse_dim", c_float), ("eps", c_float)),
    )


class Order:
    """The order in which threads take the rows of `[F, S, H, d]` tensors: that in which `model` has them in memory."""

    def __init__(self, model: Tensor, channels: int) -> None:
        self._axes = (0, 1, 2) if model.stride(1) >= model.stride(2) else (0, 2, 1)
        frames, middle, inner = (model.shape[axis] for axis in self._axes)
        rows, lanes = frames * middle * inner, model.shape[3] // channels
        self.walk = Walk(Divisor.of(middle), Divisor.of(inner), rows - 1, lanes.bit_length() - 1)
        self._threads = rows * lanes

    def operands(self, *tensors: Tensor) -> list[Operand]:
        """The tensors must outlive the launch call: these hold only their addresses."""
        return [Operand(x.data_ptr(), *(_byte_stride(x, axis) for axis in self._axes)) for x in tensors]

    def threads(self, rows_each: int = 1) -> int:
        return -(-self._threads // rows_each)


def temporal_conv_act(x: Tensor, weight: Tensor, l2norm: bool, out: Tensor) -> None:
    frames, tokens, heads, _ = x.shape
    x, weight = readable(x), dense(weight).view(heads, -1).expand(1, tokens, heads, -1)
    order, conv = Order(x[:1], CHANNELS), _kernel("vdn_temporal_conv", x, weight)
    runs = -(-frames // RUN)
    params = ConvParams(*order.operands(x, out, weight), order.walk, Divisor.of(runs), frames, RUN, l2norm)
    conv.launch(runs * -(-order.threads() // conv.threads), params)


def silu_l2norm(x: Tensor, l2norm: bool, out: Tensor) -> None:
    x, order = readable(x), Order(out, CHANNELS)
    params = SiluParams(*order.operands(x, out), order.walk, l2norm)
    _kernel("vdn_silu", x).launch_threads(order.threads(SILU_ROWS), params)


def frame_stats_prep(key: Tensor, value: Tensor, beta: Tensor, outs: tuple[Tensor, ...]) -> None:
    key, value, order = readable(key), readable(value), Order(outs[0], PREP_CHANNELS)
    params = PrepParams(*order.operands(key, value, beta, *outs), order.walk)
    _kernel("vdn_stats_prep", key, beta).launch_threads(order.threads(PREP_ROWS), params)


def linear_epilogue(readout: Tensor, weight: Tensor, gate: Tensor, eps: float, out: Tensor) -> None:
    readout, gate, weight, order = readable(readout), readable(gate), dense(weight), Order(out, CHANNELS)
    params = EpilogueParams(*order.operands(readout, gate, out), weight.data_ptr(), order.walk, 1 / out.shape[3], eps)
    _kernel("vdn_epilogue", readout, weight).launch_threads(order.threads(EPILOGUE_ROWS), params)


def _byte_stride(x: Tensor, axis: int) -> int:
    """The stride of an axis of length one may be unaligned, and the convolution steps beyond the last frame."""
    return x.stride(axis) * x.element_size() if x.shape[axis] > 1 else 0


def _kernel(cubin: str, *typed: Tensor) -> Kernel:
    return kernel(
        f"portable/vdn/{cubin.removeprefix('vdn_')}",
        "_".join((cubin, *(TYPE_NAMES[x.dtype] for x in typed))),
        typed[0].device,
    )
