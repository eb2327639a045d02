"""Samples of the decode family. Whatever no query may see holds NaN, or a page id that is out of range."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tileway
from support.routes import DEVICE
from support.sample import Sample
from support.tensors import assert_same, indices, keys_last, noise
from tileway.measure.families.decode import oracle

FP8 = torch.float8_e4m3fn
NO_PAGE = 1 << 30
NEW = ("k_new", "v_new")
_WRITING = ("lengths", "q_lengths", "starts", "page_table", "k_scale", "v_scale")


def on_gpu(*values, **options):
    """A set of parameters that a CPU has no time for."""
    return pytest.param(*values, marks=pytest.mark.gpu, **options)


def attention(
    keys=70,
    lengths=None,
    *,
    starts=None,
    q_lengths=None,
    append=False,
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
    """A call of `decode_attention` on a cache with room for `keys`. `lengths` is a list, and sets the batch.

    With `append` it has `k_new` and `v_new`, and their places in the cache are stale too.
    """
    batch = batch if lengths is None else len(lengths)
    ends = indices([keys] * batch if lengths is None else lengths)[:, None]
    counts = indices(q_lengths or [tokens] * batch)[:, None]
    firsts = torch.maximum(indices(starts or [0] * batch)[:, None], ends - counts + 1 - options.get("window", keys))
    positions = torch.arange(keys, device=DEVICE)
    hidden = (positions < firsts) | (positions >= ends) | (counts == 0)
    is_new = (positions >= ends - counts) & (positions < ends) & append
    k, v = (noise(batch, keys, heads[1], dim, dtype=torch.float32, times=factor) for factor in (times, 1))
    k[hidden | is_new] = v[hidden | is_new] = stale
    if page:
        k, v, table = _paged(k, v, hidden & ~is_new, page)
        options["page_table"] = table.to(index)
    k, v = (x.to(cache or dtype) for x in (k, v))
    q = noise(batch, tokens, heads[0], dim, dtype=dtype, times=times)
    new = {name: noise(batch, tokens, heads[1], dim, dtype=dtype) for name in NEW if append}
    for x in (q, *new.values()):
        x[torch.arange(tokens, device=DEVICE) >= counts] = stale
    lists = {"lengths": lengths, "starts": starts, "q_lengths": q_lengths}
    options |= {name: indices(x, index) for name, x in lists.items() if x is not None}
    inputs = {"q": q, "k": k, "v": keys_last(v) if transposed else v, **new}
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


def amid_nan(x):
    """`x` with NaN on both sides of every axis, as aligned as it was. A transposed `v` stays transposed."""
    margins = (2, 4, 1, 8)
    wider = x.new_full([length + 2 * margin for length, margin in zip(x.shape, margins, strict=True)], math.nan)
    wider = wider if x.stride(3) == 1 else keys_last(wider)
    return wider[tuple(slice(margin, -margin) for margin in margins)].copy_(x)


def memory(x):
    """Every byte of the storage that `x` views."""
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def by_hand(sample):
    """The call without `k_new` and `v_new`, on a copy of the cache's whole memory into which the oracle wrote them."""
    inputs = dict(sample.inputs)
    copies = {memory(inputs[name]).data_ptr(): memory(inputs[name]).clone() for name in "kv"}
    for name in "kv":
        x = inputs[name]
        storage = copies[memory(x).data_ptr()].untyped_storage()
        inputs[name] = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
    options = {name: x for name, x in sample.options.items() if name in _WRITING}
    oracle.append(inputs["k"], inputs["v"], *map(inputs.pop, NEW), **options)
    return replace(sample, inputs=inputs)


def head_scales(heads, dtype=torch.float32):
    """A `k_scale` and a `v_scale` that differ from head to head."""
    steps = torch.arange(heads, device=DEVICE) / heads
    return {"k_scale": (0.3 + steps).to(dtype), "v_scale": (1.9 - steps).to(dtype)}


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


def assert_same_cache(sample, expected):
    """Byte for byte, with all the memory around it."""
    assert_same(*({name: memory(each.inputs[name]) for name in "kv"} for each in (sample, expected)))


def assert_appends(sample):
    """The call leaves the cache as the oracle does, and gives the bits of a call on that cache, which are right."""
    written = by_hand(sample)
    results = sample()
    assert_same_cache(sample, written)
    assert_near(results, written.truth())
    assert_same(results, written())


def _ragged(batch=2, heads=2):
    lengths = torch.randint(1, 71, (batch,)).tolist()
    return attention(70, lengths, heads=(2 * heads, heads), stale=1)  # an expanded cache would expose NaN


def writing(batch=2, heads=2, keys=600):
    """By default it is split. Repeating it writes the same values again, and so gives the same result."""
    lengths = torch.randint(keys // 2, keys + 1, (batch,)).tolist()
    return attention(keys, lengths, tokens=3, heads=(2 * heads, heads), append=True)


SAMPLES = {"decode_attention": _ragged, "merge_attention": merging}
