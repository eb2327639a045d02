"""The judge of `attention` with `sparsity`. Routes may group differently, so each is held to its own `Blocks`."""

import math
from fractions import Fraction
from functools import partial

import pytest
import torch

from support import int8
from support.routes import ROUTES, on
from support.tensors import assert_same
from tileway.measure.accuracy import INT8_ON_NOISE, against_plain, assert_accurate
from tileway.measure.families.attention import oracle

BLOCK = 64
MOST_SCORES = 1 << 25  # The oracle judges as many queries as this allows.


def _in_both_precisions(routes):
    """Only the cubin routes compute anything else in "int8"."""
    pairs = [on(name, each) for name in routes for each in ("full", "int8") if each == "full" or "cubin" in name]
    return pytest.mark.parametrize(("precision", "route"), pairs, indirect=["route"])


in_both_precisions = _in_both_precisions(ROUTES)
fast_in_both_precisions = _in_both_precisions(name for name in ROUTES if name != "reference")


def assert_right(sample, limit=INT8_ON_NOISE, *, device=None):
    """Judges a call's blocks, and its output given those, on `device`. Returns both. `limit` is for 8 bits."""
    out, blocks = sample(return_blocks=True)
    assert_same(sample(), out)
    assert out.is_contiguous()
    assert (out.shape, out.dtype) == (sample.inputs["q"].shape, sample.inputs["q"].dtype)
    if device is not None:
        sample, out, blocks = sample.moved(device), out.to(device), type(blocks)(*(x.to(device) for x in blocks))
    assert out.isfinite().all()
    assert_well_formed(sample, blocks)
    _assert_follows(sample, out, blocks, limit)
    return out, blocks


def _assert_follows(sample, out, blocks, limit):
    q, k, v = sample.inputs.values()
    count = max(MOST_SCORES // (blocks.query.shape[:2].numel() * k.shape[1]), 2)
    rows = torch.linspace(0, q.shape[1] - 1, min(count, q.shape[1]), dtype=torch.float64).round().long().to(q.device)
    blocks, inputs = blocks._replace(query=blocks.query[..., rows]), {"q": q[:, rows], "k": k, "v": v}
    plain = partial(oracle.sparse_attention, blocks=blocks, scale=sample.options.get("scale"))
    if sample.options.get("precision") == "int8":
        int8.assert_near(out[:, rows], plain(**{name: x.double() for name, x in inputs.items()}), limit)
    else:
        assert_accurate(against_plain(lambda **_: out[:, rows], plain, inputs, backward=False))


def assert_well_formed(sample, blocks):
    q, k, _ = sample.inputs.values()
    exact, ordinary_queries, ordinary_keys = _counts(sample)
    assert [(x.dtype, x.shape, x.is_contiguous()) for x in blocks] == [
        (torch.int32, q.transpose(1, 2).shape[:3], True),
        (torch.int32, k.transpose(1, 2).shape[:3], True),
        (torch.bool, (len(q), q.shape[2], exact + ordinary_queries, exact + ordinary_keys), True),
    ]
    assert {name: int(x.sum()) for name, x in faults(sample, blocks).items() if x.any()} == {}


def faults(sample, blocks):
    """Where the blocks break each rule, by name."""
    (query, key, mask), (q, k, _), options = blocks, sample.inputs.values(), sample.options
    (exact, _, ordinary_keys), group = _counts(sample), q.shape[2] // k.shape[2]
    key_mask = options.get("key_mask")
    is_visible = (torch.ones_like(key, dtype=torch.bool) if key_mask is None else key_mask[:, None]).expand_as(key)
    query_sizes, key_sizes = _sizes(query, mask.shape[2]), _sizes(key, mask.shape[3])
    is_filled = (key_sizes > 0).repeat_interleave(group, dim=1)[:, :, None]
    wanted = math.ceil((1 - Fraction(str(options["sparsity"]))) * ordinary_keys)
    taken, skipped = ((each & is_filled)[:, :, exact:, exact:] for each in (mask, ~mask))
    return {
        "a query without a block": (query < 0) | (query >= mask.shape[2]),
        "a key without a block, or a hidden one with": torch.where(
            is_visible, (key < 0) | (key >= mask.shape[3]), key != -1
        ),
        "a query in the wrong kind of block": (query < exact) != _is_exact(sample, q),
        "a key in the wrong kind of block": is_visible & ((key < exact) != _is_exact(sample, k)),
        "the size of a query block": _is_misfilled(query_sizes, exact),
        "the size of a key block": _is_misfilled(key_sizes, exact),
        "a prefix or suffix block that skips": (~mask & is_filled)[:, :, :exact].any(2),
        "a prefix or suffix block that is skipped": (~mask & is_filled)[..., :exact].any(3),
        "the count of blocks taken": (taken.sum(3) != (taken | skipped).sum(3).clamp(max=wanted)).any(2),
        "a better block that is skipped": _is_outranked(sample, blocks, taken, skipped).any(2),
    }


def _counts(sample):
    """The blocks of the prefix and the suffix, and the ordinary ones of the queries and of the keys."""
    exact = sample.options.get("prefix", 0) + sample.options.get("suffix", 0)
    return [math.ceil(each / BLOCK) for each in (exact, *(sample.inputs[name].shape[1] - exact for name in "qk"))]


def _is_exact(sample, x):
    token = torch.arange(x.shape[1], device=x.device)
    return (token < sample.options.get("prefix", 0)) | (token >= x.shape[1] - sample.options.get("suffix", 0))


def _sums(x, block, count):
    """Of each block's rows of `[batch, heads, seq, dim]`, in float64. Rows with no such block go to a spare one."""
    index = block.long().masked_fill((block < 0) | (block >= count), count)[..., None].expand_as(x)
    sums = x.new_zeros((*x.shape[:2], count + 1, x.shape[3]), dtype=torch.float64)
    return sums.scatter_add_(2, index, x.double())[:, :, :count]


def _sizes(block, count):
    return _sums(torch.ones_like(block)[..., None], block, count)[..., 0]


def _is_misfilled(sizes, exact):
    """No block is too large, and the ordinary ones fill from the first on."""
    ordinary = sizes[..., exact:]
    left = ordinary.sum(2, keepdim=True) - BLOCK * torch.arange(ordinary.shape[2], device=sizes.device)
    return (sizes > BLOCK).any(2) | (ordinary != left.clamp(0, BLOCK)).any(2)


def _is_outranked(sample, blocks, taken, skipped):
    """Whether each ordinary query block skips a block that ranks clearly higher than one that it takes."""
    if not taken.numel():
        return taken.any(3)
    (q, k, _), (exact, *_), scale = sample.inputs.values(), _counts(sample), sample.options.get("scale")
    sides = (q, blocks.query, blocks.mask.shape[2]), (k, blocks.key, blocks.mask.shape[3])
    means = [_sums(x.transpose(1, 2), *side) / _sizes(*side).clamp(min=1)[..., None] for x, *side in sides]
    queries = means[0][:, :, exact:] * (q.shape[3] ** -0.5 if scale is None else scale)
    of_keys = means[1], _sizes(*sides[1][1:])
    keys, sizes = (x[:, :, exact:].repeat_interleave(q.shape[2] // k.shape[2], dim=1) for x in of_keys)
    squares = _sums(k.transpose(1, 2).double().square().mean(3, keepdim=True), *sides[1][1:])[..., 0]
    squares = squares[:, :, exact:].repeat_interleave(q.shape[2] // k.shape[2], dim=1) / sizes.clamp(min=1)
    deviations = (squares - keys.square().mean(3)).clamp(min=0).sqrt()[:, :, None]
    scores = queries @ keys.mT + sizes.log()[:, :, None] + 3 * queries.norm(dim=3, keepdim=True) * deviations
    lead = scores.masked_fill(~skipped, -math.inf).amax(3) - scores.masked_fill(~taken, math.inf).amin(3)
    # A route may round both means of both scores to bf16, and adds ln n in fp32.
    return (
        lead > 2**-7 * queries.norm(dim=3) * (keys.norm(dim=3) + 3 * deviations[:, :, 0]).amax(2, keepdim=True) + 1e-5
    )
