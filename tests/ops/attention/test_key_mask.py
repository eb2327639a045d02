"""A key that `key_mask` hides does not exist."""

import math

import pytest
import torch

from support.attention import behind, dense, masked
from support.routes import DEVICE, fast_routes, heavy
from support.tensors import assert_same, coins, spaced

pytestmark = pytest.mark.usefixtures("route", "deterministic")

KEYS = 300
# Each gives a mask from the keys' indices and a column of one number for each of its rows: 70, 128, 186.
PATTERNS = {
    "scattered": lambda key, cut: coins(len(cut), len(key)),
    "left": lambda key, cut: key >= cut,
    "right": lambda key, cut: key < cut,
    "hole": lambda key, cut: (key < 5) | (key > cut + 100),
    "one_visible": lambda key, cut: key == cut,
    "one_hidden": lambda key, cut: key != cut,
    "none_hidden": lambda key, cut: key < cut + KEYS,
    "first_sample": lambda key, cut: (key >= 0) & (cut > 70),
}
LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "spaced": spaced,
    "cropped": lambda x: torch.cat([~x[:, :3], x, ~x[:, :4]], dim=1)[:, 3:-4],
    "expanded_batch": lambda x: x[:1].expand_as(x),
    "expanded_keys": lambda x: torch.tensor([[False], [True]], device=DEVICE).expand_as(x),
}


def mask_of(pattern, rows):
    return PATTERNS[pattern](torch.arange(KEYS, device=DEVICE), 70 + 58 * torch.arange(rows, device=DEVICE)[:, None])


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("rows", [heavy(1), 3], ids=["shared", "own"])
def test_hidden_keys_may_hold_nan(pattern, rows):
    behind(mask_of(pattern, rows), dense(20, KEYS, batch=3, heads=(2, 1))).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dim", [64, 128])
def test_what_hidden_keys_hold_changes_no_bit(pattern, dim):
    key_mask, sample = mask_of(pattern, 3), dense(200, KEYS, batch=3, dim=dim)
    behind(key_mask, sample).assert_accurate()
    expected = behind(key_mask, sample, 0)()
    for stale in (math.nan, -math.inf, 1e38):
        assert_same(behind(key_mask, sample, stale)(), expected)


@pytest.mark.parametrize("rows", [1, 2], ids=["shared", "own"])
def test_a_sample_with_no_visible_key_gives_zeros(rows):
    key_mask = coins(rows, 150)
    key_mask[0] = False
    out = behind(key_mask, dense(20, heads=(2, 1)))()
    assert out.flatten(1).any(1).tolist() == [False, rows == 2]


@pytest.mark.parametrize("precision", ["full", heavy("int8")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mask_of_any_strides_gives_the_same_bits(layout, precision):
    key_mask = LAYOUTS[layout](coins(2, 150))
    sample = behind(key_mask, dense(20, heads=(1, 1), precision=precision))
    assert not key_mask.is_contiguous()
    assert_same(sample(), sample(key_mask=key_mask.contiguous()))


@pytest.mark.heavy
def test_a_mask_that_is_changed_in_place_counts_in_the_next_call():
    sample = masked()
    sample()
    sample.overwrite(masked())
    sample.assert_accurate()


@pytest.mark.gpu
@fast_routes
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_graph_replays_on_a_mask_that_is_changed_in_place(precision):
    clean, graph = dense(200, KEYS, batch=3, precision=precision), torch.cuda.CUDAGraph()
    sample = behind(mask_of("none_hidden", 3), clean)
    sample()  # Triton cannot load a kernel during a capture
    with torch.cuda.graph(graph):
        out = sample()
    for pattern in PATTERNS:
        other = behind(mask_of(pattern, 3), clean)
        sample.overwrite(other)
        graph.replay()
        assert_same(out, other())
