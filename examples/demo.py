"""Runs video sparse attention on a synthetic video: Wan 1.3B at 480p on a GPU, something small on a CPU."""

import math
import sys

import torch

import tileway
from tileway.measure.dense import dense_attention
from tileway.measure.families.vsa.shapes import typical_shape
from tileway.measure.site import default_device, device_name
from tileway.measure.timing import time_call


def main() -> int:
    torch.manual_seed(0)
    device = default_device()
    shape = typical_shape(device)
    q, k, v, gate = shape.inputs(device, smooth=True).values()  # each [batch, tokens, heads, dim], in raster order

    def sparse() -> torch.Tensor:
        return tileway.vsa(q, k, v, grid=shape.grid, sparsity=shape.sparsity, gate=gate)

    decision = tileway.explain(tileway.vsa, q, k, v, grid=shape.grid, sparsity=shape.sparsity, gate=gate)
    tokens = math.prod(shape.grid)
    print(f"video   {shape.name}: grid {shape.grid}, {tokens} tokens, {shape.heads} heads, {shape.dtype}")
    print(f"        each of {shape.tiles} tiles attends to {shape.topk} (sparsity {shape.sparsity})")
    print(f"route   {decision.route} on {device_name(device)}")
    for route, reasons in decision.refused.items():
        print(f"        not {route}: {'; '.join(reasons)}")

    deviation = shape.checker(q, k, v, gate)(sparse())
    print(f"error   {deviation.error:.1e} against float64 (relative L2, sampled tiles)")

    ours, dense = time_call(sparse, device).ms, dense_attention(device)
    with dense.setting():
        dense.call(q, k, v)  # The first call pays for setting up.
        theirs = time_call(lambda: dense.call(q, k, v), device).ms
    print(f"time    {ours:.2f} ms; {dense.name} attention takes {theirs:.2f} ms, {theirs / ours:.2f}x as long")
    if decision.route == "reference":
        print("        The reference route is the definition in plain PyTorch. The fast routes need an NVIDIA GPU.")
    return 0 if deviation.ok else 1


if __name__ == "__main__":
    sys.exit(main())
