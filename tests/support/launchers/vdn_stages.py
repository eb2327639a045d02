import torch

from tileway.ops.vdn.stages import triton as stages
from tileway.ops.vdn.stages.arguments import Gather

# No kernel differs between chips, so they share out the head sizes.
VARIANTS = {80: (16, torch.float16), 90: (128, torch.bfloat16), 100: (256, torch.bfloat16), 120: (64, torch.float16)}


def call(chip, frames, heads, tiling):
    """With more than one frame it normalises, writes frame-major, and bridges from a text state."""
    (dim, dtype), has_all = VARIANTS[chip], frames > 1
    x = torch.empty(frames, tiling.num_tokens, heads, dim, dtype=dtype)
    by_frame = torch.empty_like(x).view(frames, heads, -1, dim).transpose(1, 2)
    out, wide = by_frame if has_all else x, torch.empty_like(by_frame, dtype=torch.float32)
    stages.temporal_conv_act(x, x.new_empty(heads * dim, 5), has_all, out)
    stages.silu_l2norm(x, has_all, out)
    stages.frame_stats_prep(x, x, x.new_empty(x.shape[:3]), (by_frame, wide, wide, by_frame))
    stages.linear_epilogue(by_frame, x.new_empty(dim), x, 1e-6, x)

    states, alpha = torch.empty(frames, heads, dim, dim), torch.empty(frames, heads, dim)
    gather = Gather(states, states, alpha, states[0] if has_all else None, [0, frames - 1] * frames, has_all, dtype)
    stages.gather_linear_state(gather, torch.empty_like(states, dtype=dtype))
