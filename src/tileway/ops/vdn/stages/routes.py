"""The routes of each stage, and the calls that they refuse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops.operands import HALVES, copy_notes, dtype_refusals, is_dense
from tileway.ops.vdn.heads import dim_refusals
from tileway.ops.vdn.stages import arguments, cubin, reference
from tileway.routing import Implementation, Operation, Route, register

MAX_ROWS = 2**31 - 1  # tokens times heads: a kernel numbers its rows in 32 bits, and only their addresses in 64
CASES = "tileway.measure.families.vdn_stages.cases"


class Call(NamedTuple):
    """What the routes of the stages judge."""

    dtype: torch.dtype
    dim: int
    has_too_many_rows: bool
    doubles: tuple[str, ...]  # the arguments with a dtype of their own that are fp64
    copies: tuple[str, ...] = ()  # no route refuses over a copy
    has_loose_weight: bool = False  # one that is not contiguous and aligned


def _facts(rows: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> Call:
    """`rows` are the activations as `[F, S, H, d]`."""
    x = next(iter(rows.values()))
    doubles = tuple(name for name, dtype in dtypes.items() if dtype == torch.float64)
    copies = copy_notes(**rows) if x.numel() else ()
    return Call(x.dtype, x.shape[3], x.numel() > MAX_ROWS * x.shape[3], doubles, copies)


def _weighted_facts(rows: Mapping[str, Tensor], weight: Tensor) -> Call:
    return _facts(rows, {"weight": weight.dtype})._replace(has_loose_weight=not is_dense(weight))


def gather_facts(gather: arguments.Gather) -> Call:
    states = {"prefix": gather.prefix.transpose(1, 2), "suffix": gather.suffix.transpose(1, 2)}
    dtypes = {"alpha": gather.alpha.dtype, "out_dtype": gather.out_dtype}
    if gather.text_state is not None:
        states["text_state"], dtypes["text_state"] = gather.text_state[None].transpose(1, 2), gather.text_state.dtype
    return _facts(states, dtypes)


def _refusals(call: Call, accepted: tuple[torch.dtype, ...] = HALVES) -> list[str]:
    rows = [f"tokens times heads is above {MAX_ROWS}"] if call.has_too_many_rows else []
    doubles = [f"{name} is float64, needs float32 or narrower" for name in call.doubles]
    return dtype_refusals(call.dtype, accepted) + dim_refusals(call.dim) + rows + doubles


def _gather_refusals(call: Call) -> list[str]:
    return _refusals(call, (torch.float32, *HALVES))


def _copies(call: Call) -> tuple[str, ...]:
    return call.copies


def _cubin_copies(call: Call) -> tuple[str, ...]:
    return call.copies + ("weight is copied: it is not both contiguous and aligned",) * call.has_loose_weight


@torch.no_grad()
def _describe_conv(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    x, weight, heads, dim, _, _ = arguments.temporal_conv_act(*args, **kwargs)
    return _weighted_facts({"x": x.view(*x.shape[:2], heads, dim)}, weight), x.device


@torch.no_grad()
def _describe_silu(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    tokens, _, _ = arguments.silu_l2norm(*args, **kwargs)
    return _facts({"tokens": tokens[None]}, {}), tokens.device


@torch.no_grad()
def _describe_prep(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    key, value, beta, _, _ = arguments.frame_stats_prep(*args, **kwargs)
    return _facts({"key": key[None], "value": value[None]}, {"beta": beta.dtype}), key.device


@torch.no_grad()
def _describe_epilogue(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    readout, weight, gate, _ = arguments.linear_epilogue(*args, **kwargs)
    return _weighted_facts({"readout": readout.transpose(1, 2), "gate": gate[None]}, weight), readout.device


@torch.no_grad()
def _describe_gather(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    gather = arguments.gather_linear_state(*args, **kwargs)
    return gather_facts(gather), gather.prefix.device


_TRITON = "tileway.ops.vdn.stages.triton"


def _stage(name: str, source: str, describe: Callable[..., tuple[Call, torch.device]]) -> Operation[Call]:
    routes: tuple[Route[Call], ...] = (
        Route("cubin", Implementation(cubin, _refusals, _cubin_copies, cubins=(cubin.FOLDER + source,))),
        Route("triton", Implementation(_TRITON, _refusals, _copies, triton=True)),
        Route("reference", Implementation(reference)),
    )
    return register(Operation(name, routes, describe, CASES))


_GATHER_ROUTES: tuple[Route[Call], ...] = (
    Route("triton", Implementation(_TRITON, _gather_refusals, _copies, triton=True)),
    Route("reference", Implementation(reference)),
)

TEMPORAL_CONV_ACT = _stage("temporal_conv_act", "temporal_conv", _describe_conv)
SILU_L2NORM = _stage("silu_l2norm", "silu", _describe_silu)
FRAME_STATS_PREP = _stage("frame_stats_prep", "stats_prep", _describe_prep)
LINEAR_EPILOGUE = _stage("linear_epilogue", "epilogue", _describe_epilogue)
GATHER_LINEAR_STATE = register(Operation("gather_linear_state", _GATHER_ROUTES, _describe_gather, CASES))
