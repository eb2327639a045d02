"""The operation's routes, which are those of block-sparse attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.ops.block_sparse import routes as engine
from tileway.ops.operands import copy_notes
from tileway.ops.vdn.window import arguments
from tileway.ops.vdn.window.pattern import TILE, Video, tiling_of
from tileway.routing import Operation, register

CASES = "tileway.measure.families.vdn_window.cases"


def facts(q: Tensor, video: Video) -> engine.Call:
    # Each chunk fills at least one tile. A video that is too long by this count is not worth cutting into runs.
    least = max(q.shape[1], video.frames // video.chunk * TILE)
    return engine.facts(q, least if least > engine.MAX_TOKENS else tiling_of(video).num_tiles * TILE)


def _describe(*args: Any, **kwargs: Any) -> tuple[engine.Call, torch.device]:
    (q, k, v), video, _ = arguments.window_attention(*args, **kwargs)
    return facts(q, video)._replace(copies=copy_notes(q=q, k=k, v=v)), q.device


WINDOW_ATTENTION = register(Operation("window_attention", engine.routes(), _describe, CASES))
