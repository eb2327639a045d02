import torch

from tileway.ops.vdn.stages import triton as stages
from tileway.ops.vdn.stages.interface import States

# No kernel differs between chips, so they share out the head sizes.
VARIANTS = {80: (16, torch.float16), 90: (128, torch.bfloat16), 100: (256, torch.bfloat16), 120: (64, torch.float16)}


def call(chip, frames, heads, tiling):
    """With more than one frame it normalises, writes frame-major, and bridges from a text state."""
    (dim, dtype), has_all = VARIANTS[chip], frames > 1
    x = torch.empty(frames, tiling.num_tokens, heads, dim, dtype=dtype)
    by_frame = torch.empty_like(x).view(frames, heads, -1, dim).transpose(1, 2)
    out, wide = by_frame if has_all else x, torch.empty_like(by_frame, dtype=torch.float32)
    stages.temporal_conv_act((x, x.new_empty(heads * dim, 5), out), has_all)
    stages.silu_l2norm((x, out), has_all)
    stages.frame_stats_prep((x, x, x.new_empty(x.shape[:3]), by_frame, wide, wide, by_frame))
    stages.linear_epilogue((by_frame, x, x.new_empty(dim), x), 1e-6)

    states, alpha = torch.empty(frames, heads, dim, dim), torch.empty(frames, heads, dim)
    tensors = States(states, states, alpha, states[0] if has_all else None, torch.empty_like(states, dtype=dtype))
    stages.gather_linear_state(tensors, (0, frames - 1) * frames, has_all)
