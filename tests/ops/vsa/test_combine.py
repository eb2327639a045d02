"""`combine`: one rounding, the promoted dtype, and no memory beyond its output."""

from itertools import product

import pytest
import torch

from support.memory import allocated_bytes
from support.routes import DEVICE
from support.tensors import LAYOUTS, assert_same, noise
from tileway import combine

SHAPE, ROWS = (2, 128, 3, 16), (2, 2, 3, 16)
HALVES = [torch.bfloat16, torch.float16]
gates = pytest.mark.parametrize("gate", ["tensor", 0, 1])
reuse = pytest.mark.parametrize("reuse_sparse", [False, True])


def operands(gate="tensor", dtype=torch.bfloat16):
    return (
        noise(*ROWS, dtype=dtype),
        noise(*SHAPE, dtype=dtype),
        noise(*SHAPE, dtype=dtype) if gate == "tensor" else gate,
    )


def in_fp32(coarse, sparse, gate):
    return sparse.float() + gate * coarse.float().repeat_interleave(64, dim=1)


@gates
@reuse
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_fp32_value_is_rounded_once(gate, reuse_sparse, dtype, mode):
    args = operands(gate, dtype)
    expected = in_fp32(*args).to(dtype)
    with mode():
        assert_same(combine(*args, reuse_sparse=reuse_sparse), expected)


@reuse
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_the_same_bits(layout, reuse_sparse):
    for strided in range(3):
        args = [LAYOUTS[layout](x) if index == strided else x for index, x in enumerate(operands())]
        expected = in_fp32(*args).bfloat16()
        out = combine(*args, reuse_sparse=reuse_sparse)
        assert_same(out, expected)
        assert out is args[1] or out.is_contiguous()


def test_any_number_is_a_gate():
    args = operands(-0.3)
    torch.testing.assert_close(combine(*args).float(), in_fp32(*args), rtol=2**-7, atol=2**-7)


@reuse
def test_the_dtype_is_promoted_and_a_narrower_sparse_is_left_alone(reuse_sparse):
    for dtypes in product([*HALVES, torch.float32], repeat=3):
        args = [x.to(dtype) for x, dtype in zip(operands(), dtypes, strict=True)]
        is_mixed, before, expected = len(set(dtypes)) > 1, args[1].clone(), in_fp32(*args)
        out = combine(*args, reuse_sparse=reuse_sparse)
        torch.testing.assert_close(out, expected if is_mixed else expected.to(dtypes[0]))
        assert torch.equal(args[1], before) == (is_mixed or not reuse_sparse)


@gates
@pytest.mark.parametrize("layout", ["cropped", "heads_first", None])
def test_it_allocates_its_output_or_nothing(gate, layout):
    coarse, sparse, gate = operands(gate)
    sparse = LAYOUTS[layout](sparse) if layout else sparse
    assert allocated_bytes(lambda: combine(coarse, sparse, gate)) == sparse.nbytes
    assert allocated_bytes(lambda: combine(coarse, sparse, gate, reuse_sparse=True)) == 0
    with torch.no_grad():
        assert combine(coarse, sparse.requires_grad_(), gate, reuse_sparse=True) is sparse


@reuse
@pytest.mark.parametrize("tracks_sparse", [False, True])
def test_gradients(reuse_sparse, tracks_sparse):
    coarse, sparse, gate = operands(dtype=torch.float32)
    leaves = [x.requires_grad_() for x in (coarse, gate, *[sparse] * tracks_sparse)]
    upstream = noise(*SHAPE, dtype=torch.float32)
    expected = torch.autograd.grad(in_fp32(coarse, sparse, gate), leaves, upstream)
    out = combine(coarse, sparse, gate, reuse_sparse=reuse_sparse)
    assert (out is sparse) == (reuse_sparse and not tracks_sparse)
    torch.testing.assert_close(torch.autograd.grad(out, leaves, upstream), expected)


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        args = operands()
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        combine(*args, reuse_sparse=True)


@pytest.mark.usefixtures("compiler")
@gates
@reuse
def test_it_compiles_as_one_graph_to_the_same_bits(gate, reuse_sparse):
    args = operands(gate)
    expected = combine(*args)
    out = torch.compile(combine, fullgraph=True, backend="aot_eager")(*args, reuse_sparse=reuse_sparse)
    assert_same(out, expected)
    assert (out.data_ptr() == args[1].data_ptr()) == reuse_sparse


def test_autocast_changes_nothing():
    args = operands()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = combine(*args)
    assert_same(out, combine(*args))


@pytest.mark.parametrize("shape", [(), (2, 128, 3, 1), (1, 128, 3, 16), (2, 3, 128, 16), (2, 128, 48), ROWS], ids=str)
def test_a_gate_of_any_other_shape_is_refused(shape):
    with pytest.raises(ValueError, match="gate must have shape"):
        combine(*operands(noise(*shape)))


@pytest.mark.parametrize(("block", "message"), [(0, "block must be"), (100, "block must divide"), (32, "coarse must")])
def test_a_block_that_does_not_fit_is_refused(block, message):
    with pytest.raises(ValueError, match=message):
        combine(*operands(), block=block)


def test_an_empty_batch():
    assert combine(*(x[:0] for x in operands())).shape == (0, *SHAPE[1:])
