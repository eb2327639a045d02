"""Samples of the VSA family. The defaults are small and ragged, and share their Triton kernels."""

import math
from functools import cache

import torch

import tileway
from support.sample import Sample
from support.tensors import coins, indices, noise
from tileway.measure.families.vsa import oracle


def layer(grid=(3, 4, 9), *, batch=2, heads=2, dim=64, dtype=torch.bfloat16, times=1, gate="tensor", **options):
    """A call of `vsa`, with `topk=2` unless told otherwise. `times` enlarges q and k."""
    tokens = len(oracle.tile_of_token(grid, prefix=options.get("prefix", ())))
    factors = {"q": times, "k": times, "v": 1} | ({"gate": 1} if gate == "tensor" else {})
    inputs = {name: noise(batch, tokens, heads, dim, dtype=dtype, times=factor) for name, factor in factors.items()}
    choice = {} if options.keys() & {"topk", "sparsity", "mask"} else {"topk": 2}
    options |= {"grid": grid} | choice | ({} if gate == "tensor" else {"gate": gate})
    return Sample(tileway.vsa, _with_our_choice(dtype), inputs, options)


@cache
def _with_our_choice(dtype):
    """Routes may differ at near-ties, so the yardstick takes the tiles that the route under test takes."""

    def vsa(q, k, v, *, gate, mask=None, topk=None, sparsity=None, **options):
        if mask is None:
            operands = (x.detach().to(dtype) for x in (q, k, v))
            _, mask = tileway.vsa(*operands, topk=topk, sparsity=sparsity, return_mask=True, **options)
        return oracle.vsa(q, k, v, gate=gate, mask=mask, **options)

    return vsa


def attention(mask=None, *, sizes=None, block=64, batch=2, heads=2, dim=64, dtype=torch.bfloat16, times=1, **options):
    """A call of `block_sparse_attention` whose key padding holds NaN. `times` enlarges q and k."""
    if mask is None:
        mask = coins(batch, heads, 2, 3 if sizes is None else len(sizes), chance=0.6)
        mask[:, :, 0, 0] = True
    rows, columns = (blocks * block for blocks in mask.shape[2:])
    q, k = (noise(batch, tokens, heads, dim, dtype=dtype, times=times) for tokens in (rows, columns))
    inputs = {"q": q, "k": _padded(k, sizes, block), "v": _padded(noise(*k.shape, dtype=dtype), sizes, block)}
    options |= {"mask": mask, "block": block, "kv_sizes": sizes and indices(sizes), "return_lse": True}
    return Sample(tileway.block_sparse_attention, oracle.block_sparse_attention, inputs, options)


def mean(sizes=None, *, block=64, batch=2, heads=2, dim=64, dtype=torch.bfloat16):
    """A call of `block_mean` whose padding holds NaN."""
    x = noise(batch, (3 if sizes is None else len(sizes)) * block, heads, dim, dtype=dtype)
    options = {"block": block, "sizes": sizes and indices(sizes)}
    return Sample(tileway.block_mean, oracle.block_mean, {"x": _padded(x, sizes, block)}, options)


def topk(columns=37, k=5, *, batch=2, heads=2, dtype=torch.float32):
    return Sample(
        tileway.topk_mask, oracle.topk_mask, {"scores": noise(batch, heads, 3, columns, dtype=dtype)}, {"k": k}
    )


def large():
    """Enough to fill the GPU several times over."""
    return layer((13, 30, 26), batch=1, heads=4, dim=128, prefix=77, sparsity=0.8)


def rows_holding(counts, tiles):
    """A `[1, 1, len(counts), tiles]` mask whose rows select so many random tiles."""
    ranks = noise(1, 1, len(counts), tiles, dtype=torch.float32).argsort()
    return ranks < indices(counts)[:, None]


def _padded(x, sizes, block):
    for index, size in enumerate(sizes or ()):
        x[:, index * block + size : (index + 1) * block] = math.nan
    return x


def _sizes():
    return [64, *torch.randint(1, 64, (2,)).tolist()]


# For the promises that every operation makes. Each call draws new values, masks and sizes in the same shapes.
SAMPLES = {
    "vsa": lambda batch=2, heads=2: layer((3, 4, 7), batch=batch, heads=heads, prefix=5, topk=1),
    "block_sparse_attention": lambda batch=2, heads=2: attention(
        coins(batch, heads, 3, 3, chance=0.7), sizes=_sizes(), batch=batch, heads=heads
    ),
    "block_mean": lambda batch=2, heads=2: mean(_sizes(), batch=batch, heads=heads),
    "topk_mask": lambda batch=2, heads=2: topk(batch=batch, heads=heads),
}

# A sample for each `n`, whose lengths grow with it.
OF_LENGTH = {
    "vsa": lambda n: layer((3, 5, 2 * n + 3), prefix=n, sparsity=0.6),
    "block_sparse_attention": lambda n: attention(coins(2, 2, n, n + 1), sizes=[40] * (n + 1)),
    "block_mean": lambda n: mean([40] * n),
    "topk_mask": lambda n: topk(40 + n, n),
}

LARGE = {"vsa": large}
