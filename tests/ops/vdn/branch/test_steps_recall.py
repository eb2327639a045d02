"""The Triton route's scans and readout, against the reference steps in float64."""

import pytest
import torch

from support.routes import DEVICE, heavy, only
from support.tensors import laid_out, noise
from tileway.measure.accuracy import against_truth, assert_accurate
from tileway.ops.vdn.bounds import Window
from tileway.ops.vdn.branch import reference
from tileway.ops.vdn.branch.interface import Memory, Readers, Transitions
from tileway.ops.vdn.branch.routes import LINEAR_BRANCH

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("deterministic")
LIMIT = 0.006  # about three roundings to bf16


def inputs(batch=1, frames=4, per_frame=5, heads=1, dim=16, dtype=torch.float16):
    q, gate, d_out, k, v = (noise(batch, frames * per_frame, heads, dim, dtype=dtype) for _ in range(5))
    beta = noise(*q.shape[:3]).sigmoid()
    transitions = reference.transitions(reference.features(k, None, (), True), v, beta, frames, "vdn_solve")
    alpha = (noise(batch, frames, heads, dim, dtype=torch.float32) + 2).sigmoid()
    memory = Memory(transitions, alpha, noise(batch, heads, dim, dim, dtype=torch.float32), Window(1, 1), True)
    return d_out, Readers(q, gate, noise(dim), 1e-6), memory


def results(steps, d_out, readers, memory):
    batch, tokens, heads, dim = d_out.shape
    out, dq, d_gate = padded = d_out.new_full((3, batch, tokens + 2, heads, dim), 7.0)
    steps.recall(readers, memory, out[:, 1:-1])
    d = steps.recall_backward(d_out, readers, memory, dq[:, 1:-1], d_gate[:, 1:-1])
    assert (padded[:, :, [0, -1]] == 7).all()
    assert (d.start is None) == (memory.start is None)
    named = dict(zip(("out", "dq", "d_gate"), padded[:, :, 1:-1], strict=True)) | d.transitions._asdict()
    return named | {"alpha": d.alpha, "weight": d.weight} | ({} if d.start is None else {"start": d.start})


def assert_matches(d_out, readers, memory):
    ours = results(LINEAR_BRANCH.steps("triton", DEVICE), d_out, readers, memory)
    start = None if memory.start is None else memory.start.double()
    wide = Memory(Transitions(*(x.double() for x in memory.transitions)), memory.alpha.double(), start, *memory[3:])
    truths = results(reference, d_out.double(), readers._replace(q=readers.q.double()), wide)
    assert_accurate(against_truth(name, ours[name], truth, LIMIT) for name, truth in truths.items())


@pytest.mark.parametrize(
    ("frames", "window"),
    [
        (1, Window(5, 1, 1)),
        (2, Window(1, 0)),
        (9, Window(2, 1, 1)),
        (8, Window(3, 0)),
        (4, Window(2**70, 0, 2**70 - 2)),
        (18, Window(1, 2**70, 1)),
    ],
)
def test_windows(frames, window):
    d_out, readers, memory = inputs(frames=frames)
    assert_matches(d_out, readers, memory._replace(window=window))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about rows of padding
def test_strided_batches_with_no_start_bridge_or_eps():
    d_out, readers, memory = inputs(batch=2, frames=3, heads=2)
    readers = Readers(laid_out(readers.q, "fused"), laid_out(readers.gate, "strided_dim"), readers.weight.double(), 0)
    memory = memory._replace(start=None, window=Window(1, 0), is_bridged=False)
    assert_matches(laid_out(d_out, "heads_first"), readers, memory)


@only("triton")
@pytest.mark.parametrize(("dim", "per_frame"), [(128, 200), heavy(256, 33)])
def test_large_heads(route, dim, per_frame):
    d_out, readers, memory = inputs(frames=2, per_frame=per_frame, dim=dim, dtype=torch.bfloat16)
    assert_matches(d_out, readers, memory._replace(window=Window(1, 0)))


def test_a_frame_longer_than_a_program():
    from tileway.kernels_triton.vdn.schedules import READOUT_SPAN

    assert_matches(*inputs(frames=1, per_frame=READOUT_SPAN + 3))


@pytest.mark.parametrize(("size", "dim", "dtype"), [(1e6, 16, torch.float16), (1e-30, 128, torch.bfloat16)])
def test_states_beyond_the_range_of_fp16(size, dim, dtype):
    d_out, readers, memory = inputs(frames=2, dim=dim, dtype=dtype)
    assert_matches(d_out, readers, memory._replace(start=memory.start * size))


def test_a_clamped_alpha_has_no_gradient_on_a_bridge():
    d_out, readers, memory = inputs()
    memory.alpha[:, 1, :, :3] = torch.tensor([0, 1e-13, 1e-11], device=DEVICE)
    assert_matches(d_out, readers, memory)
