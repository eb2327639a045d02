"""Random calls of the QAT family."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from support import qat
from support.stress import rules
from support.stress.trial import Trial
from support.tensors import noise
from tileway.ops.qat.arguments import DV_MODES, KV_TILES
from tileway.ops.qat.reference import quantize
from tileway.ops.qat.routes import TRITON_DIMS

NEAR_EDGE = 1e-3  # A weight that is relatively so close to a rounding edge may fall on either side.
CUBIN = {"dim": 128, "dtype": torch.bfloat16, "kv_tile": 128, "causal": False}
TRITON = {"dim": 64, "dtype": torch.float16, "kv_tile": 32}  # A GPU compiles these kernels for other tests too.


class MaybeLong(Trial):
    """`triton_long` would pass over such short calls, so it takes a share of those that are forced on `triton`."""

    def faults(self, dice, route):
        is_long = route == "triton" and not self.sample.options["causal"] and dice.chance(0.3)
        return super().faults(dice, "triton_long" if is_long else route)


def attention(dice):
    batch, heads = dice.size(3, small=1), dice.size(4, small=2)
    queries, keys = (dice.size(min(2400 // (batch * heads), 900), small=140) for _ in range(2))
    free = {"dim": dice.choice(TRITON_DIMS), "dtype": dice.half(), "kv_tile": dice.choice(KV_TILES)}
    kind = {"causal": dice.chance(0.4)} | dice.variant(dice.among(CUBIN, CUBIN, TRITON), free, free)
    sample = qat.attention(
        queries,
        queries if kind["causal"] or dice.chance(0.3) else keys,
        batch=batch,
        heads=heads,
        scale=dice.scale(kind["dim"]),
        dv=dice.choice(DV_MODES),
        **kind,
    ).given(return_lse=dice.chance(0.8))
    return MaybeLong(sample, lambda results, expected: rules.attention(results, expected, _flips(sample)))


def _flips(sample):
    """How far each row of out and of dv moves if all its weights that lie on an edge are rounded the other way."""
    q, k, v = quantize(torch.cat(list(sample.inputs.values()), 1)).float().transpose(1, 2).split(_lengths(sample), 2)
    options, (keys, dim) = sample.options, k.shape[2:]
    scores = q @ k.mT * (options["scale"] or dim**-0.5)
    if options["causal"]:
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    tiles = F.pad(scores, (0, -keys % options["kv_tile"]), value=-math.inf).unflatten(3, (-1, options["kv_tile"]))
    running = tiles.amax(4, keepdim=True).cummax(3).values.expand_as(tiles).flatten(3)[..., :keys]
    lse = scores.logsumexp(3, keepdim=True)
    shifts = torch.stack([running, (running[..., -1:] if options["dv"] == "row_max" else lse).expand_as(running)])
    weights = (scores - shifts).exp()
    gaps = torch.sub(*quantize(torch.stack([weights * (1 + NEAR_EDGE), weights * (1 - NEAR_EDGE)])))
    forward, backward = gaps * (shifts - lse).exp()
    # Random rows are nearly orthogonal, so the moves add up in squares. The upstream gradient has a variance of 1.
    moves = {"out": (forward * v.norm(dim=3)[:, :, None]).norm(dim=3), "dv": backward.norm(dim=2) * math.sqrt(dim)}
    return {name: 2 * x.mT for name, x in moves.items()}


def _lengths(sample):
    return [x.shape[1] for x in sample.inputs.values()]


def quantization(dice):
    leading = [dice.size(most, small=3) for most in dice.sample([2, 3, 5, 40], dice.randrange(5))]
    shape, dtype = (*leading, dice.among(64, 128, 16 * dice.size(20), dice.size(300))), dice.half()
    sizes = 2 ** noise(*leading, 1, dtype=torch.float32, times=dice.among(0, 6)).clamp(-20, 13)
    sample = qat.quantization(*shape, dtype=dtype).mapped(partial(torch.mul, other=sizes.to(dtype)))
    return Trial(sample, rules.same_bits)


CALLS = {"qat_attention": (attention, 16), "nvfp4_fake_quantize": (quantization, 4)}
