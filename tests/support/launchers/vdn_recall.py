import torch

from tileway.ops.vdn.bounds import Window
from tileway.ops.vdn.branch.interface import Memory, Readers, Transitions
from tileway.ops.vdn.branch.triton import readout

# Head size and dtype. A head size of 256 has the same tiles on every chip, so one with little shared memory builds it.
VARIANTS = {
    80: [(128, torch.float16)],
    90: [(128, torch.bfloat16)],
    100: [(128, torch.bfloat16)],
    120: [(256, torch.bfloat16)],
}


def call(chip, batch, heads, tiling):
    readout.major_of = lambda _: chip // 10
    frames, per_frame = batch, min(tiling.num_tokens, 16 + batch % 16)
    for dim, dtype in VARIANTS[chip]:
        x = torch.empty(batch, frames * per_frame, heads, dim, dtype=dtype)
        matrices = torch.empty(batch, frames, heads, dim, dim)
        start = torch.empty(batch, heads, dim, dim) if batch > 1 else None
        window, weight = Window(batch, heads, batch % 2), torch.empty(dim, dtype=dtype if batch > 1 else torch.float32)
        memory = Memory(
            Transitions(matrices, matrices), torch.empty(batch, frames, heads, dim), start, window, batch > 1
        )
        readout.recall(Readers(x, x, weight, 1e-6), memory, x)
        readout.recall_backward(x, Readers(x, x, weight, 1e-6), memory, x, x)
