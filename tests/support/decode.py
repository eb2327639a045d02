"""Samples of the decode family. Whatever no query may see holds NaN, or a page id that is out of range."""

import math

import torch
import torch.nn.functional as F

import tileway
from support.routes import DEVICE
from support.sample import Sample
from support.tensors import indices, keys_last, noise
from tileway.measure.families.decode import oracle

FP8 = torch.float8_e4m3fn
NO_PAGE = 1 << 30


def attention(
    keys=70,
    lengths=None,
    *,
    starts=None,
    batch=2,
    tokens=1,
    heads=(4, 2),
    dim=64,
    page=None,
    transposed=False,
    dtype=torch.bfloat16,
    cache=None,
    index=torch.int32,
    times=1,
    stale=math.nan,
    **options,
):
    """A call of `decode_attention` on a cache with room for `keys`. `lengths` is a list, and sets the batch."""
    batch = batch if lengths is None else len(lengths)
    ends = indices([keys] * batch if lengths is None else lengths)[:, None]
    firsts = torch.maximum(indices(starts or [0] * batch)[:, None], ends - tokens + 1 - options.get("window", keys))
    positions = torch.arange(keys, device=DEVICE)
    hidden = (positions < firsts) | (positions >= ends)
    k, v = (noise(batch, keys, heads[1], dim, dtype=torch.float32, times=factor) for factor in (times, 1))
    k[hidden] = v[hidden] = stale
    if page:
        k, v, table = _paged(k, v, hidden, page)
        options["page_table"] = table.to(index)
    k, v = (x.to(cache or dtype) for x in (k, v))
    q = noise(batch, tokens, heads[0], dim, dtype=dtype, times=times)
    options |= {name: indices(x, index) for name, x in {"lengths": lengths, "starts": starts}.items() if x is not None}
    inputs = {"q": q, "k": k, "v": keys_last(v) if transposed else v}
    return Sample(tileway.decode_attention, oracle.decode_attention, inputs, options | {"return_lse": True}, False)


def _paged(k, v, hidden, page):
    """Shuffles the pages. Page 0, where a careless lookup would land, belongs to no sequence."""
    batch, keys = hidden.shape
    count, spare = -(-keys // page), -keys % page
    table = 1 + torch.randperm(batch * count).to(DEVICE).view(batch, count)
    pools = [x.new_full((batch * count + 1, page, *x.shape[2:]), math.nan) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table] = F.pad(x, (0, 0, 0, 0, 0, spare), value=math.nan).unflatten(1, (count, page))
    is_unused = F.pad(hidden, (0, spare), value=True).unflatten(1, (count, page)).all(-1)
    return *pools, table.masked_fill(is_unused, NO_PAGE)


def merging(parts=3, *, batch=2, tokens=3, heads=2, dim=64, dtype=torch.bfloat16, **options):
    outs = noise(parts, batch, tokens, heads, dim, dtype=dtype)
    options["lses"] = noise(*outs.shape[:4], dtype=torch.float32, times=2)
    return Sample(tileway.merge_attention, oracle.merge_attention, {"outs": outs}, options, False)


def logits(heads, dtype=torch.float32):
    """Sinks that matter beside tens or thousands of keys."""
    return noise(heads, dtype=dtype, times=2) + 4


def assert_near(results, truths):
    """Value by value, so that one wrong row shows. This is several times tighter than the accuracy rule."""
    (out, lse), (true_out, true_lse) = ([x.cpu() for x in pair] for pair in (results, truths))
    floor = true_out.abs().max().item() / 2048
    torch.testing.assert_close(out.double(), true_out.double(), rtol=torch.finfo(out.dtype).eps, atol=floor)
    torch.testing.assert_close(lse, true_lse.float(), rtol=1e-5, atol=1e-4)


def assert_right(sample):
    results = sample()
    assert results[0].dtype == next(iter(sample.inputs.values())).dtype
    assert_near(results, sample.truth())


def _ragged(batch=2, heads=2):
    lengths = torch.randint(1, 71, (batch,)).tolist()
    return attention(70, lengths, heads=(2 * heads, heads), stale=1)  # an expanded cache would expose NaN


SAMPLES = {"decode_attention": _ragged, "merge_attention": merging}
