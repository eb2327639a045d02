import torch

from tileway.ops.attention import triton as route
from tileway.ops.attention.interface import Layout, Operands, Sparsity


def call(_chip, batch, heads, tiling):
    """The prefix gives a launch of its own. The grouping runs for real, so the sequence is kept short."""
    tokens = Layout(min(tiling.num_tokens, 128), sum(tiling.prefix))
    q, k = (torch.zeros(batch, tokens.tokens, each, 128, dtype=torch.bfloat16) for each in (heads, 1))
    route.sparse(Operands(q, k, k, None), Sparsity(tokens, tokens, 1, 1.0, False, False, q.shape[3]))
