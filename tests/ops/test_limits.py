"""Past a documented limit the fast routes refuse, from the shapes alone. All tensors here are on the meta device."""

import pytest
import torch

import tileway
from support.operations import SAMPLES, function_of
from support.routes import CHIPS
from tileway.measure.cases import cases_of
from tileway.ops.vdn.window import pattern
from tileway.routing import operations

# For an example of `seq` tokens: a length that the fast routes take, one that they refuse, and the reason's number.
TOKENS, ROWS = (1 << 26, (1 << 27) + 2048, "134,217,728"), (1 << 24, 1 << 31, "2147483647")
LIMITS = {
    **dict.fromkeys(["vsa", "block_sparse_attention", "block_mean", "qat_attention", "window_attention"], TOKENS),
    **dict.fromkeys(["attention", "linear_branch", "text_state"], TOKENS),
    **dict.fromkeys(["temporal_conv_act", "silu_l2norm", "frame_stats_prep", "linear_epilogue"], ROWS),
    "topk_mask": (1 << 33, (1 << 33) + 64, TOKENS[2]),  # a score for 64 tokens
    "nvfp4_fake_quantize": ((1 << 31) - 16, (1 << 31) - 15, "2,147,483,632"),
    "decode_attention": (1 << 30, (1 << 30) + 1, "1,073,741,824"),
}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def example(name, seq):
    return cases_of(operations()[name]).example(torch.bfloat16, 128, seq)


def assert_refused(function, arguments, number):
    decision = tileway.explain(function, **arguments, arch="sm90")
    assert decision.route == "reference"
    with tileway.use_route("triton"), pytest.raises(tileway.RouteError, match=number):
        tileway.explain(function, **arguments, arch="sm90")


@pytest.mark.parametrize("name", LIMITS)
def test_a_sequence_that_is_too_long(name):
    taken, refused, number = LIMITS[name]
    assert tileway.explain(function_of(name), **example(name, taken), arch="sm90").route != "reference"
    assert_refused(function_of(name), example(name, refused), number)


def test_too_many_rows_of_decoding():
    q = meta((1 << 22) + 1, 1, 8, 64)
    assert_refused(tileway.decode_attention, {"q": q, "k": q, "v": q}, "33,554,432")
    lses = meta(1, *q.shape[:3], dtype=torch.float32)
    assert_refused(tileway.merge_attention, {"outs": q[None], "lses": lses}, "33,554,432")


@pytest.mark.parametrize("grid", [(1 << 40, 1, 1), (1 << 26, 1, 1), (1 << 18, 32, 32)], ids=str)
def test_a_window_over_too_many_frames_is_refused_without_listing_them(grid, monkeypatch):
    monkeypatch.delattr(pattern.Video, "cuts")
    x = meta(1, grid[0] * grid[1] * grid[2], 1, 64)
    assert_refused(tileway.vdn.window_attention, {"q": x, "k": x, "v": x, "grid": grid, "chunk": 0}, TOKENS[2])


@pytest.mark.parametrize("name", SAMPLES)
def test_every_chip_has_a_fast_route_and_an_unknown_one_takes_triton(name):
    sample = SAMPLES[name]()
    assert "reference" not in {sample.planned(chip).route for chip in CHIPS}
    decision = sample.planned("sm130")
    assert decision.route == "triton"
    assert ("sm130" in str(decision)) or not any(route.cubins for route in operations()[name].routes)
