"""`vsa` against float64: the output and every gradient."""

import pytest
import torch
import torch.nn.functional as F

from support.routes import heavy, only
from support.tensors import coins
from support.vsa import layer, rows_holding
from tileway.measure.accuracy import against_plain, assert_accurate, relative_error

pytestmark = pytest.mark.usefixtures("route", "deterministic")

RAGGED = (5, 7, 9)  # 12 tiles of eight different sizes


@pytest.mark.parametrize("times", [1, heavy(8), 32])
def test_large_inputs(times):
    layer(batch=1, prefix=5, times=times).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("times", [1, 8, 32])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_types_and_head_sizes(dtype, dim, times):
    layer(RAGGED, dtype=dtype, dim=dim, times=times, topk=5).assert_accurate()


def test_fp16_with_head_size_128():
    layer(batch=1, heads=1, dtype=torch.float16, dim=128).assert_accurate()


@only("reference")
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.float64, 24), (torch.bfloat16, 5)], ids=str)
def test_what_only_the_reference_takes(dtype, dim):
    layer(RAGGED, dtype=dtype, dim=dim, prefix=3).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("grid", [(8, 8, 8), (1, 9, 13), (13, 1, 1), (1, 1, 2), (3, 3, 3), (9, 6, 10)], ids=str)
def test_grids(grid):
    layer(grid, heads=3, sparsity=0.6).assert_accurate()


def test_a_single_token_sees_only_itself():
    sample = layer((1, 1, 1), batch=1, gate=1.0)
    results = sample.results(torch.ones_like)
    assert torch.equal(results["out"], 2 * sample.inputs["v"])
    assert (results["dv"] == 2).all()
    # The truth is zero, so there is no relative error: what remains is the fp32 rounding of a sum of 64 terms.
    assert max(results["dq"].abs().max(), results["dk"].abs().max()) < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("tile", "dim"),
    [
        *[(tile, 64) for tile in [(1, 8, 8), (2, 4, 8), (8, 8, 1), (64, 1, 1), (1, 1, 64), (16, 2, 2)]],
        *[(tile, 64) for tile in [(4, 4, 8), (2, 8, 8), (128, 1, 1)]],
        *[(tile, 128) for tile in [(4, 8, 8), (1, 16, 16), (1, 1, 256)]],
    ],
    ids=str,
)
def test_tile_shapes(tile, dim):
    layer((5, 9, 11), batch=1, tile=tile, dim=dim, prefix=3, topk=3).assert_accurate()


@pytest.mark.parametrize("tile", [(2, 8, 8), (4, 8, 8)], ids=str)
def test_large_tiles_with_a_small_neighbour(tile):
    layer((2, 8, 10), batch=1, heads=1, tile=tile, topk=1).assert_accurate()


@pytest.mark.parametrize(
    "prefix", [heavy(1), heavy(64), (65, 0, 3), heavy((63, 17, 128)), heavy([16, 15, 1, 48, 49, 200])], ids=str
)
def test_prefix_segments(prefix):
    layer((2, 4, 6), batch=1, heads=1, prefix=prefix, topk=1).assert_accurate()


@pytest.mark.heavy
def test_a_prefix_longer_than_a_large_tile():
    layer((5, 9, 11), batch=1, tile=(4, 8, 8), dim=128, prefix=(300, 77)).assert_accurate()


@pytest.mark.heavy
def test_more_tiles_than_one_block_of_the_coarse_branch():
    layer((1, 1, 5), batch=1, prefix=(3,) * 130, topk=1).assert_accurate()


@pytest.mark.parametrize("gate", [0, heavy(1), -0.3])
def test_number_gates(gate):
    layer(batch=1, heads=1, gate=gate).assert_accurate()


@pytest.mark.parametrize("scale", [heavy(0.3), -0.2, 0])
def test_scales(scale):
    layer(batch=1, heads=1, scale=scale).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("rows", [(2, 3), (1, 3), (2, 1), (1, 1)], ids=str)
def test_given_masks_broadcast(rows):
    layer(RAGGED, heads=3, prefix=70, mask=coins(*rows, 14, 14)).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("gate", [0, "tensor"])
def test_rows_of_unequal_counts(gate):
    layer(RAGGED, gate=gate, mask=rows_holding([1, 7, 0, 12] * 3, 12)).assert_accurate()


@pytest.mark.heavy
def test_no_sparsity_and_no_gate_is_dense_attention():
    def dense(q, k, v):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    sample = layer(RAGGED, prefix=9, sparsity=0, gate=0)
    sample.assert_accurate()
    truth = dense(**sample.mapped(torch.Tensor.double).inputs)
    assert relative_error(sample(), truth) < torch.finfo(torch.bfloat16).eps


@pytest.mark.heavy
@pytest.mark.parametrize("wanted", ["q", "k", "v", "gate"])
def test_one_input_alone_requires_grad(wanted):
    sample = layer(mask=coins(2, 2, 3, 3, chance=0.7))

    def plain(**one):
        return sample.plain(**(sample.mapped(lambda x: x.to(one[wanted].dtype)).inputs | sample.options | one))

    assert_accurate(against_plain(sample, plain, {wanted: sample.inputs[wanted]}))


@pytest.mark.gpu
def test_rows_of_more_than_256_tiles():
    # 300 tiles, none of them full, keep the float64 scores at 180 MB.
    layer((1, 60, 80), batch=1, heads=1, topk=280).assert_accurate()
