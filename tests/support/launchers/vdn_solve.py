import torch

from tileway.ops.vdn.branch.triton import solve

# Head size and dtype. Hopper has tiles of its own for 128; SM80 and SM120 share theirs, so they share the work.
VARIANTS = {
    80: [(128, torch.bfloat16)],
    90: [(128, torch.bfloat16)],
    100: [(128, torch.bfloat16)],
    120: [(256, torch.float16)],
}


def call(chip, batch, heads, tiling):
    solve.major_of = lambda _: chip // 10
    frames, tokens = batch, tiling.num_tokens
    for dim, dtype in VARIANTS[chip]:
        x = torch.empty(batch, frames * tokens, heads, dim, dtype=dtype)
        beta = torch.empty(batch, frames * tokens, heads)
        result = solve.transitions(x, x, beta, frames, "vdn_solve")
        solve.transitions_backward(result, result, x, x, beta, "vdn_solve", beta)
