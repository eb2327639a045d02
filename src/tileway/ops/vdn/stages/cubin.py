"""The `cubin` route: launchers of the four kernels in kernels_cuda/portable/vdn/."""

from __future__ import annotations

from torch import Tensor

from tileway.ops.operands import is_dense, reader
from tileway.ops.vdn.stages.interface import Run, Tensors
from tileway.runtime.kernel import TYPE_NAMES, Kernel, kernel
from tileway.runtime.launch import PER_CALL, Launch, addresses, divisor

FOLDER = "portable/vdn/"

CHANNELS, PREP_CHANNELS = 8, 4  # to a thread
ROWS = 2  # to a thread: `kRows` of every kernel but the convolution
# Frames to a block. It first reads four more, so short runs waste instructions, while long ones end unevenly.
# An H100 would gain 4% from runs of 8, but an H200 would lose 13%.
RUN = 21


class _Order:
    """The order in which threads take the rows of `[F, S, H, d]` tensors: that in which `model` has them in memory."""

    def __init__(self, model: Tensor, channels: int) -> None:
        self._axes = (0, 1, 2) if model.stride(1) >= model.stride(2) else (0, 2, 1)
        frames, middle, inner = (model.shape[axis] for axis in self._axes)
        rows, lanes = frames * middle * inner, model.shape[3] // channels
        self.walk = divisor(middle), divisor(inner), rows - 1, lanes.bit_length() - 1
        self.threads = rows * lanes

    def operands(self, **tensors: Tensor) -> dict[str, object]:
        """An `Operand` (walk.cuh) for each tensor."""
        return {name: (PER_CALL, *(_byte_stride(x, axis) for axis in self._axes)) for name, x in tensors.items()}

    def launch(self, function: Kernel, /, **params: object) -> Launch:
        return Launch(function, function.blocks(-(-self.threads // ROWS)), walk=self.walk, **params)


def prepare_temporal_conv_act(tensors: Tensors, l2norm: bool) -> Run:
    ((x,), read), ((weight,), read_weight) = reader(tensors[:1]), reader(tensors[1:2], _is_loose)
    frames, tokens, heads, _ = x.shape
    order, function, runs = _Order(x[:1], CHANNELS), _kernel("temporal_conv", x, weight), -(-frames // RUN)
    launch = Launch(
        function,
        runs * function.blocks(order.threads),
        **order.operands(x=x, weight=weight.view(heads, -1).expand(1, tokens, heads, -1), out=tensors[2]),
        walk=order.walk,
        runs=divisor(runs),
        frames=frames,
        run_frames=RUN,
        l2norm=l2norm,
    )

    def run(each: Tensors) -> None:
        operands = *read(each[:1]), *read_weight(each[1:2]), each[2]
        launch(*addresses(*operands))

    return run


def prepare_silu_l2norm(tensors: Tensors, l2norm: bool) -> Run:
    ((x,), read), order = reader(tensors[:1]), _Order(tensors[1], CHANNELS)
    launch = order.launch(_kernel("silu", x), **order.operands(x=x, out=tensors[1]), l2norm=l2norm)

    def run(each: Tensors) -> None:
        (x,) = read(each[:1])
        launch(x.data_ptr(), each[1].data_ptr())

    return run


def prepare_frame_stats_prep(tensors: Tensors) -> Run:
    ((key, value), read), (beta, *outs) = reader(tensors[:2]), tensors[2:]
    order = _Order(outs[0], PREP_CHANNELS)
    results = dict(zip(("key_copy", "key_fp32", "scaled_key", "scaled_value"), outs, strict=True))
    launch = order.launch(
        _kernel("stats_prep", key, beta), **order.operands(key=key, value=value, beta=beta, **results)
    )

    def run(each: Tensors) -> None:
        key, value = read(each[:2])
        launch(*addresses(key, value, *each[2:]))

    return run


def prepare_linear_epilogue(tensors: Tensors, eps: float) -> Run:
    ((readout, gate), read), ((weight,), read_weight) = reader(tensors[:2]), reader(tensors[2:3], _is_loose)
    out, order = tensors[3], _Order(tensors[3], CHANNELS)
    launch = order.launch(
        _kernel("epilogue", readout, weight),
        **order.operands(readout=readout, gate=gate, out=out),
        weight=PER_CALL,
        inverse_dim=1 / out.shape[3],
        eps=eps,
    )

    def run(each: Tensors) -> None:
        operands = *read(each[:2]), each[3], *read_weight(each[2:3])
        launch(*addresses(*operands))

    return run


def _is_loose(weight: Tensor) -> bool:
    return not is_dense(weight)


def _byte_stride(x: Tensor, axis: int) -> int:
    """The stride of an axis of length one may be unaligned, and the convolution steps beyond the last frame."""
    return x.stride(axis) * x.element_size() if x.shape[axis] > 1 else 0


def _kernel(name: str, *typed: Tensor) -> Kernel:
    return kernel(FOLDER + name, "_".join(("vdn", name, *(TYPE_NAMES[x.dtype] for x in typed))), typed[0].device)
