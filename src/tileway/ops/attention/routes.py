"""The operation's routes, which are those of the block-sparse engine."""

from __future__ import annotations

from typing import Any

import torch

from tileway.ops.attention import arguments
from tileway.ops.block_sparse import routes as engine
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.operands import copy_notes
from tileway.routing import Operation, register

CASES = "tileway.measure.families.attention.cases"


def facts(call: arguments.Attention) -> engine.Call:
    """The kernels number the keys of all rows of a key mask in one sequence, each row padded to a pair of groups."""
    keys, rows = call.k.shape[1], 1 if call.key_mask is None else len(call.key_mask)
    return engine.facts(call.q, max(call.q.shape[1], rows * (keys + -keys % (2 * GROUP))), call.precision)


def _describe(*args: Any, **kwargs: Any) -> tuple[engine.Call, torch.device]:
    call = arguments.attention(*args, **kwargs)
    return facts(call)._replace(copies=copy_notes(q=call.q, k=call.k, v=call.v)), call.q.device


ATTENTION = register(Operation("attention", engine.routes(), _describe, CASES, is_tuned=engine.is_tuned))
