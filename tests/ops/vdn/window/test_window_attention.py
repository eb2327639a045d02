"""Window attention against a dense token mask."""

import math
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tileway
from support.routes import CHIPS, heavy, only
from support.vdn_window import window
from tileway import vdn
from tileway.measure.families.vdn_window import oracle
from tileway.ops.block_sparse import masks
from tileway.ops.vdn.bounds import ANCHORS
from tileway.ops.vdn.window.pattern import TILE, Video, mask_of, tiling_of

CALLS = {
    "one_frame": lambda: window((1, 5, 7), 0, heads=1),
    "two_frames": lambda: window((2, 1, 3), (4, 2), heads=1, chunk=0, radius=0, anchors="none"),
    "short_last_chunk": lambda: window((8, 2, 9), heads=1, chunk=3, radius=0, anchors="rows"),
    "no_chunks": lambda: window((7, 4, 4), chunk=0, anchors="columns", scale=-0.3),
    "frames_of_several_tiles": lambda: window((7, 9, 31), 300, batch=2),
    "fp16_head_size_64": lambda: window((11, 5, 13), 77, dim=64, dtype=torch.float16),
    "large_inputs": lambda: window((9, 5, 7), times=32),
    "sees_all": lambda: window(radius=99),
}


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", [*list(CALLS)[:3], *map(heavy, list(CALLS)[3:])])
def test_outputs_and_gradients(name):
    CALLS[name]().assert_accurate()


@pytest.mark.gpu
@pytest.mark.usefixtures("route")
@only("cubin", "triton")
def test_production_frames():
    window((22, 24, 42), 512, heads=1, chunk=5).assert_accurate()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    prefix=st.sampled_from([0, 1, 300]),
    frames=st.integers(1, 13),
    per_frame=st.sampled_from([1, 37, 130]),
    chunk=st.integers(1, 6),
    radius=st.integers(0, 3),
    anchors=st.sampled_from(ANCHORS),
)
def test_the_tile_mask_is_the_token_mask(prefix, frames, per_frame, chunk, radius, anchors):
    video = Video(prefix, frames, per_frame, chunk, radius, anchors)
    made, tiling = mask_of(video, torch.device("cpu")), tiling_of(video)
    mask, tiles = masks.unpack(made.bits, tiling.num_tiles)[0, 0], tiling.positions() // TILE
    at = torch.arange(prefix + frames * per_frame)
    options = {"grid": (frames, 1, per_frame), "prefix": prefix, "chunk": chunk, "radius": radius, "anchors": anchors}
    assert torch.equal(mask[tiles][:, tiles], oracle.sees(at[:, None], at, **options))
    assert torch.equal(made.counts[0, 0], mask.sum(1, dtype=torch.int32))


def test_a_mask_is_built_in_little_more_memory_than_its_own():
    tracemalloc.start()
    try:
        bits = mask_of(Video(0, 16_384, 1, 1, 8, "both"), torch.device("cpu")).bits
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert bits.nbytes == 32 << 20
    assert bits.nbytes <= peak < 1.3 * bits.nbytes


def test_a_token_averages_the_frames_of_its_bounds():
    v = torch.eye(12, dtype=torch.float64)[None, :, None]
    out = vdn.window_attention(v * 0, v, v, grid=(12, 1, 1), anchors="none")[0, :, 0]
    assert vdn.window_bounds(12, 5, 1) == [(-5, 9)] * 5 + [(0, 14)] * 5 + [(5, 19)] * 2
    assert vdn.window_bounds(3, 0, 2) == [(-2, 2), (-1, 3), (0, 4)]
    frames_seen = [row.nonzero().flatten().tolist() for row in out[[4, 5, 10]]]
    assert frames_seen == [list(range(10)), list(range(12)), list(range(5, 12))]


def test_a_window_beyond_64_bits_sees_all():
    sample = window().moved("cpu")
    assert torch.equal(sample(chunk=10**30, radius=10**30), sample(chunk=6, radius=0))


@pytest.mark.parametrize("arch", CHIPS)
def test_the_default_route(arch):
    assert window().planned(arch).route == "cubin"
    assert window(dim=36).planned(arch).route == "reference"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grid": (6, 3, 4)}, ValueError, "q must hold 79 tokens"),
        ({"grid": (6, 15)}, ValueError, "grid must hold 3"),
        ({"prefix": -1}, ValueError, "prefix"),
        ({"chunk": -1}, ValueError, "chunk must be at least 0"),
        ({"radius": 1.5}, TypeError, "radius must be an integer"),
        ({"anchors": "ends"}, ValueError, "anchors must be 'both' or"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"v": None}, TypeError, "v must be a tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    sample = window()
    with pytest.raises(error, match=message):
        sample(**change)
    with pytest.raises(error, match=message):
        tileway.explain(vdn.window_attention, **sample.inputs | sample.options | change)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.usefixtures("route")
@only("cubin")
def test_for_the_sanitizer():
    sample = window((7, 5, 13), 21, heads=1)
    results, expected = sample.results(), sample.moved("cpu").mapped(torch.Tensor.double)
    with tileway.use_route("reference"):
        for name, truth in expected.results().items():
            assert (results[name].cpu() - truth).norm() < 1e-2 * truth.norm(), name
