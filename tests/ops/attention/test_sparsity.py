"""With `sparsity`, the blocks are well formed and well chosen, and they define the result."""

import math
from functools import partial

import pytest
import torch

import tileway
from support.attention import behind, dense, masked, sparse
from support.routes import DEVICE, heavy, only
from support.sparsity import assert_right, assert_well_formed, in_both_precisions
from support.tensors import assert_same, coins, noise, spaced
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS, relative_error
from tileway.ops.attention import reference

pytestmark = pytest.mark.usefixtures("route", "deterministic")

ONE_HEAD = {"batch": 1, "heads": (1, 1)}


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture
def call(precision):
    return partial(sparse, precision=precision)


@in_both_precisions
@pytest.mark.parametrize("tokens", [1, heavy(63), heavy(64), 65, 129, heavy(1000), on_a_gpu(4097), on_a_gpu(20_011)])
def test_ragged_lengths(call, tokens):
    assert_right(call(tokens, batch=1, heads=(2, 1)))


@in_both_precisions
@pytest.mark.parametrize(
    ("queries", "keys"),
    [heavy(1, 300), (33, 4500), (200, 1), heavy(700, 130), heavy(65, 1025), on_a_gpu(9000, 300), on_a_gpu(130, 70_000)],
)
def test_two_unrelated_lengths(call, queries, keys):
    """The 8-bit bound is one on the mean over many rows, so a single query comes with many heads."""
    assert_right(call(queries, keys, make=masked, sparsity=0.95, batch=1, heads=(max(32 // queries, 1), 1)))


@in_both_precisions
@pytest.mark.parametrize("heads", [heavy((10, 2)), on_a_gpu((28, 4)), (4, 2), heavy((3, 3))], ids=str)
def test_grouped_heads(call, heads):
    assert_right(call(40, 200, make=masked, batch=1, heads=heads))


@in_both_precisions
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(72, torch.bfloat16), heavy(24, torch.float16), heavy(128, torch.bfloat16), heavy(128, torch.float16)],
    ids=str,
)
def test_head_sizes_and_types(call, dim, dtype):
    assert_right(call(130, 700, make=masked, dim=dim, dtype=dtype, **ONE_HEAD))


@in_both_precisions
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_any_scale(call, scale):
    assert_right(call(70, 600, scale=scale, **ONE_HEAD))


@in_both_precisions
@pytest.mark.parametrize("sparsity", [0.8, 0.9])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.gpu
def test_noise_of_a_real_length(call, sparsity, dim):
    assert_right(call(8192, sparsity=sparsity, dim=dim, batch=1, heads=(2, 2)))


@pytest.mark.heavy
@in_both_precisions
@pytest.mark.parametrize(
    ("sparsity", "blocks", "taken"),
    [(0.7, 10, 3), (0.85, 20, 3), (1 / 3, 3, 2), (0.5, 5, 3), (1e-9, 7, 7), (1 - 1e-9, 7, 1)],
)
def test_the_count_of_blocks_taken(call, sparsity, blocks, taken):
    _, chosen = call(70, 64 * blocks, sparsity=sparsity, **ONE_HEAD)(return_blocks=True)
    assert chosen.mask.sum(3).unique().tolist() == [taken]


@pytest.mark.heavy
def test_with_every_block_taken_it_is_dense_attention():
    sample = masked(200, 333)
    sample.wrapped(lambda function: partial(function, sparsity=0.01)).assert_accurate()


@pytest.mark.heavy
def test_without_sparsity_a_prefix_changes_nothing():
    sample = dense(150, 150)
    assert_same(sample(sparsity=0, prefix=70, suffix=3), sample())


@in_both_precisions
@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [(70, 9), heavy(1, 0), heavy(0, 1), heavy(64, 64), heavy(0, 200), heavy(329, 0), heavy(330, 0), heavy(200, 130)],
)
def test_a_prefix_and_a_suffix_are_exact(call, precision, prefix, suffix):
    sample = call(prefix=prefix, suffix=suffix, **ONE_HEAD)
    out, _ = assert_right(sample)
    (q, k, v), text = sample.inputs.values(), [*range(prefix), *range(330 - suffix, 330)]
    if precision == "full":
        of_text = dense().given(q=q[:, text], k=k, v=v)
        of_text.wrapped(lambda _: lambda **_: out[:, text]).assert_accurate()


@pytest.mark.heavy
@in_both_precisions
@pytest.mark.parametrize("tokens", [700, on_a_gpu(20_011)])
def test_padded_text_before_and_after_a_video(call, tokens):
    key_mask = torch.ones(3, tokens, dtype=torch.bool, device=DEVICE)
    key_mask[0, 17:226], key_mask[1, :226], key_mask[1:, -30:] = False, False, False
    assert_right(behind(key_mask, call(tokens, batch=3, heads=(2, 1), prefix=226, suffix=40)))


KEYS = 900
MASKS = {
    "most_hidden": lambda: coins(2, KEYS, chance=0.1),
    "one_row": lambda: coins(1, KEYS),
    "one_visible": lambda: torch.arange(KEYS, device=DEVICE).expand(2, -1) == 777,
    "one_hidden": lambda: torch.arange(KEYS, device=DEVICE)[None] != 0,
    "whole_blocks": lambda: torch.arange(KEYS, device=DEVICE)[None] >= KEYS - 512,
    "first_sample_hidden": lambda: coins(2, KEYS, chance=torch.tensor([[0.0], [0.8]])),
    "all_hidden": lambda: coins(1, KEYS, chance=0),
    "spaced": lambda: spaced(coins(2, KEYS)),
}


@in_both_precisions
@pytest.mark.parametrize("pattern", [name if "first" in name or "most" in name else heavy(name) for name in MASKS])
def test_hidden_keys_may_hold_nan(call, pattern):
    key_mask = MASKS[pattern]()
    out, _ = assert_right(behind(key_mask, call(70, KEYS, heads=(1, 1))))
    assert_same(out.flatten(1).any(1), key_mask.any(1).expand(2))


@pytest.mark.heavy
@in_both_precisions
def test_what_hidden_keys_hold_changes_no_bit(call):
    key_mask, sample = coins(2, KEYS), call(KEYS, heads=(2, 1), prefix=100, return_blocks=True)
    expected = behind(key_mask, sample, 0)()
    for stale in (math.nan, -math.inf, 1e38):
        assert_same(behind(key_mask, sample, stale)(), expected)


@pytest.mark.heavy
@in_both_precisions
@pytest.mark.parametrize("names", ["q", "k", "qk", "qkv"])
@pytest.mark.parametrize("factor", [0, 1], ids=["zeros", "identical"])
def test_tokens_that_are_all_the_same(call, names, factor):
    sample = call(600, batch=1, heads=(2, 1))
    same = {name: (factor * sample.inputs[name][:, :1]).repeat(1, 600, 1, 1) for name in names}
    assert_right(sample.given(**same), INT8_ON_HARD_INPUTS)


@pytest.mark.heavy
@in_both_precisions
def test_half_of_the_tokens_are_zeros(call):
    sample = call(600, batch=1, heads=(2, 1))
    for x in sample.inputs.values():
        x[:, 300:] = 0
    assert_right(sample)


@pytest.mark.heavy
@in_both_precisions
def test_keys_and_values_with_a_mean(call):
    sample = call(200, 1500, batch=1, heads=(2, 1))
    sample.inputs["k"][..., :4] += 30
    assert_right(sample, INT8_ON_HARD_INPUTS)
    assert_right(sample.given(v=sample.inputs["v"] + 1), INT8_ON_HARD_INPUTS)


@pytest.mark.heavy
@in_both_precisions
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_small_and_large_values(call, factor):
    sample = call(200, 1500, batch=1, heads=(2, 1))
    assert_right(sample.given(v=sample.inputs["v"] * factor), INT8_ON_HARD_INPUTS)


@pytest.mark.heavy
def test_queries_and_keys_32_times_larger_than_usual():
    sample = sparse(200, 1500, batch=1, heads=(2, 1))
    assert_right(sample.given(q=32 * sample.inputs["q"], k=32 * sample.inputs["k"]))


@in_both_precisions
def test_fp16_near_its_limit(call):
    """A block's sum of keys or of values would overflow fp16, and so would a score before its scale."""
    sample = call(70, 700, dtype=torch.float16, scale=2.0**-16, **ONE_HEAD)
    _, k, v = sample.inputs.values()
    assert_right(sample.given(k=k.clamp(-4, 4) * 2**13, v=50_000 + 1000 * v))


@pytest.mark.heavy
@pytest.mark.parametrize("size", [16, 1024])
def test_padding_and_empty_blocks_get_no_weight_beside_keys_far_below_zero(size):
    sample = behind(torch.arange(400, device=DEVICE)[None] % 3 == 0, sparse(20, 400, sparsity=0.9))
    q, k, _ = sample.inputs.values()
    q.zero_()
    q[..., 0], k[..., 0] = size, -size
    assert_right(sample)


@pytest.mark.heavy
@in_both_precisions
@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize(
    ("value", "tokens"), [(math.nan, slice(None)), (math.inf, slice(5, None, 50))], ids=["nan", "inf"]
)
def test_nan_stays_in_its_sample_and_head(call, name, value, tokens):
    """A query head shares its grouping of the keys with the rest of its group, whose bits may therefore change."""
    sample = call(make=masked, return_blocks=True)
    clean = sample()
    sample.inputs[name][1, tokens, 0] = value
    out, blocks = sample()
    assert not out[1, :, 0].isfinite().all()
    assert out[1, :, 1].isfinite().all() or name != "q"
    assert_same(*[(x[0], x[1, :, 2:], y.mask[0], y.mask[1, 2:]) for x, y in ((out, blocks), clean)])
    assert_well_formed(sample, blocks)


@pytest.mark.heavy
@in_both_precisions
@pytest.mark.parametrize("clusters", [16, on_a_gpu(128)])
def test_planted_clusters_are_found(call, clusters):
    """Each query belongs to one cluster of keys, and these lie scattered. Unsorted blocks would miss most of them."""
    sample = call(128 * clusters, sparsity=0.75, batch=1, heads=(2, 1))
    centres = noise(clusters, 64, times=1.5)
    q, k = (
        centres[torch.randperm(x.shape[1]).to(DEVICE) % clusters][None, :, None] + 0.02 * x
        for x in (sample.inputs["q"], sample.inputs["k"])
    )
    exact = dense().given(q=q[:, ::16], k=k, v=sample.inputs["v"]).truth()
    assert relative_error(sample(q=q, k=k)[:, ::16], exact) < 0.1


@pytest.mark.parametrize("has_mask", [False, True], ids=["dense", "masked"])
@pytest.mark.parametrize(
    "shape", [{"batch": 0}, {"queries": 0, "keys": 70}, {"keys": 0}, {"heads": (0, 2)}, {"heads": (0, 0)}], ids=str
)
def test_with_nothing_to_attend_to_the_result_is_zeros_or_empty(shape, has_mask):
    sample = sparse(**shape)
    q, k, _ = sample.inputs.values()
    sample = sample.given(key_mask=coins(*k.shape[:2])) if has_mask else sample
    out, blocks = sample(return_blocks=True)
    assert_same([out, sample()], [torch.zeros_like(q)] * 2)
    assert [x.shape for x in blocks] == [x.shape for x in sample.moved("meta")(return_blocks=True)[1]]
    assert (blocks.query >= 0).all()
    assert ((blocks.key >= 0) == (sample.options["key_mask"][:, None] if has_mask else True)).all()


@only("reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_reference_gives_the_same_in_chunks(monkeypatch, dtype):
    """At head size 2, the blocks are ranked four at a time."""
    monkeypatch.setattr(reference, "CHUNK", 1)
    assert_right(sparse(1400, make=masked, dim=2, dtype=dtype, prefix=300, batch=1, heads=(2, 1)))


@only("reference")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda blocks: blocks.query[0, 0, 100].add_(1),
        lambda blocks: blocks.query[0, 0, 0].add_(1),
        lambda blocks: blocks.key[0, 0, 100].fill_(-1),
        lambda blocks: blocks.mask[0, 0, 0, 3].fill_(False),
        lambda blocks: blocks.mask[0, 0, 3, 0].fill_(False),
        lambda blocks: blocks.mask[0, 0, 3].fill_(True),
        lambda blocks: blocks.mask[0, 0, 3, 1:].logical_not_(),
    ],
    ids=["query", "prefix query", "key", "prefix row", "prefix column", "count", "worst blocks"],
)
def test_the_judge_finds_a_planted_fault(spoil):
    sample = sparse(10 + 6 * 64, sparsity=0.5, prefix=10, **ONE_HEAD)
    _, blocks = assert_right(sample)
    spoil(blocks)
    with pytest.raises(AssertionError):
        assert_well_formed(sample, blocks)


def test_blocks_is_public():
    assert type(sparse(1)(return_blocks=True)[1]) is tileway.Blocks
    assert tileway.Blocks._fields == ("query", "key", "mask")
