"""Other head sizes than the kernels' own, on copies whose heads are padded with zeros.

A zero column adds nothing to a score, and gives a zero column of the result, which is cropped. So only a step sees the
padding: the tensors that are saved for the backward have the same shapes on every route.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from tileway.ops.block_sparse.interface import Attended, Backward, Forward, Gradients
from tileway.ops.operands import copy

Tensors = TypeVar("Tensors", bound=tuple[Any, ...])
Options = TypeVar("Options")
Result = TypeVar("Result")

Prepare = Callable[[Tensors, Options], Callable[[Tensors], Result]]
Resize = Callable[[Any], Any]
"""Gives a tensor of another head size. None stays None."""

KERNEL_DIMS = (64, 128)


def kernel_dim(dim: int) -> int:
    """The head size of the kernels that run a call of this one."""
    return next(size for size in KERNEL_DIMS if size >= dim)


def padded(
    prepare: Prepare[Tensors, Options, Result],
    inputs: Callable[[Resize, Tensors], Tensors],
    results: Callable[[Resize, Result], Result],
) -> Prepare[Tensors, Options, Result]:
    """Extends a step to smaller heads. `inputs` and `results` resize those of its tensors whose last axis is a head.

    The step's first tensor must be one of them. At a size in `KERNEL_DIMS`, a call runs the step itself.
    """

    def prepare_padded(tensors: Tensors, options: Options) -> Callable[[Tensors], Result]:
        dim = tensors[0].shape[-1]
        if dim in KERNEL_DIMS:
            return prepare(tensors, options)
        step = prepare(inputs(_stand_in, tensors), options)
        crop = partial(_crop, dim)
        return lambda each: results(crop, step(inputs(_pad, each)))

    return prepare_padded


def _stand_in(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.new_empty(*x.shape[:-1], kernel_dim(x.shape[-1]))


def _pad(x: Tensor | None) -> Tensor | None:
    """The copy is contiguous. That of `torch.nn.functional.pad` would keep a channels-last layout."""
    if x is None:
        return None
    dim = x.shape[-1]
    wider = x.new_zeros(*x.shape[:-1], kernel_dim(dim))
    wider[..., :dim].copy_(x)
    return wider


def _crop(dim: int, x: Tensor | None) -> Tensor | None:
    return None if x is None else copy(x[..., :dim])


def forward(prepare: Prepare[Forward, Options, Attended]) -> Prepare[Forward, Options, Attended]:
    def inputs(pad: Resize, x: Forward) -> Forward:
        return x._replace(q=pad(x.q), k=pad(x.k), v=pad(x.v), gate=pad(x.gate), coarse=pad(x.coarse))

    return padded(prepare, inputs, lambda crop, y: y._replace(out=crop(y.out), ungated=crop(y.ungated)))


def backward(prepare: Prepare[Backward, Options, Gradients]) -> Prepare[Backward, Options, Gradients]:
    def inputs(pad: Resize, x: Backward) -> Backward:
        d_means = None if x.d_means is None else resize_all(pad, x.d_means)
        return x._replace(d_out=pad(x.d_out), q=pad(x.q), k=pad(x.k), v=pad(x.v), out=pad(x.out), d_means=d_means)

    return padded(prepare, inputs, resize_all)


def resize_all(resize: Resize, tensors: tuple[Tensor | None, ...]) -> Any:
    return tuple(map(resize, tensors))
