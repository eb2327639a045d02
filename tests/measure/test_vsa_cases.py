"""What the VSA family gives to `bench`: its check of a result, its peers, and records that a child can receive."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tileway
from support.benchmarks import on_an_h100
from tileway.measure.cases import Mode
from tileway.measure.families.vsa import benchmarks, cudnn, flash_attention, flashinfer, oracle, peers, shapes
from tileway.measure.families.vsa.cases import CASES
from tileway.routing import devices

CPU = torch.device("cpu")
SHAPE = replace(shapes.SMALL, grid=(5, 10, 13))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", [{}, {"smooth": True}, {"even": True}], ids=str)
def test_the_check_passes_vsa_and_notices_a_dropped_tile_or_gate(kind):
    inputs = SHAPE.inputs(CPU, **kind)
    check = SHAPE.checker(**inputs)
    assert check(tileway.vsa(**inputs, grid=SHAPE.grid, sparsity=SHAPE.sparsity)).error < 1e-5
    assert not check(tileway.vsa(**inputs, grid=SHAPE.grid, topk=SHAPE.topk - 1)).ok
    assert not check(tileway.vsa(**inputs | {"gate": 0.0}, grid=SHAPE.grid, topk=SHAPE.topk)).ok


def test_only_even_inputs_give_small_tiles_no_more_than_their_share():
    shape = replace(SHAPE, grid=(9, 14, 18), heads=8)
    sizes = oracle.tile_of_token(shape.grid).bincount().double()
    fair = 4 * shape.head_dim * shape.heads * sizes.sum() * shape.topk * sizes.mean()

    def share(**kind):
        q, k, *_ = shape.inputs(CPU, **kind).values()
        _, mask = tileway.vsa(q, k, k, grid=shape.grid, topk=shape.topk, return_mask=True)
        assert shape.useful_flops(q, k) == 4 * shape.head_dim * (mask * sizes[:, None] * sizes).sum()
        return shape.useful_flops(q, k) / fair

    assert share() < 0.8
    assert share(even=True) > 0.95


def test_ten_videos_are_the_tenths_of_the_long_one():
    long = replace(SHAPE, grid=(50, 4, 9))
    inputs, peer = long.inputs(CPU, smooth=False), peers.ten_videos(long.grid, 2, "independent")
    last = tileway.vsa(**{name: x[:, -5 * 36 :] for name, x in inputs.items()}, grid=(5, 4, 9), topk=2)
    torch.testing.assert_close(peer.call(**peer.arrange(**inputs))[-1:], last)


def test_the_production_shapes():
    counts = [(shape.tiles, shape.topk) for shape in (shapes.WAN_1_3B, shapes.WAN_14B, shapes.TOP_64, shapes.H3)]
    assert counts == [(624, 125), (1440, 144), (1440, 64), (660, 66)]


@pytest.mark.parametrize("op", CASES)
def test_the_gpu_records_reach_a_child(op):
    received = on_an_h100(op)
    assert len({(benchmark.shape, benchmark.values) for benchmark in received}) == len(received)
    for benchmark in received:
        assert {name for target in benchmark.targets for name in target.peers} <= {p.name for p in benchmark.peers}


@pytest.fixture
def cudnn_api(monkeypatch):
    """Stands in for cuDNN, which takes contiguous heads-first tensors and int32 lists, and returns dicts."""

    def forward(q, k, v, blocks, sparse_block_size=64):
        assert (blocks.dtype, sparse_block_size, all(x.is_contiguous() for x in (q, k, v))) == (torch.int32, 64, True)
        mask = torch.zeros(*blocks.shape[:3], k.shape[2] // 64, dtype=torch.bool).scatter_(3, blocks.long(), True)
        out, lse = oracle.block_sparse_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, return_lse=True)
        return {"o_tensor": out.transpose(1, 2).contiguous(), "lse_tensor": lse.transpose(1, 2)}

    def backward(d_out, q, k, v, out, lse, blocks, *, sparse_block_size):
        assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
        _, gradients = torch.autograd.functional.vjp(
            lambda *qkv: forward(*qkv, blocks, sparse_block_size)["o_tensor"], (q, k, v), d_out
        )
        return dict(zip(("dq_tensor", "dk_tensor", "dv_tensor"), gradients, strict=True))

    calls = {"forward": forward, "fp8_forward": forward, "backward": backward}
    api = SimpleNamespace(**{f"block_sparse_attention_{name}": call for name, call in calls.items()})
    monkeypatch.setitem(sys.modules, cudnn._API, api)


@pytest.mark.usefixtures("cudnn_api")
def test_cudnn_gets_the_same_mask_and_gives_the_same_gradients():
    workload = benchmarks._block_sparse_attention(SHAPE, CPU)
    leaves = [workload.inputs[name].requires_grad_() for name in "qkv"]
    fp8, full = (peer.call(**peer.arrange(**workload.inputs)) for peer in (cudnn.BLOCK_SPARSE_FP8, cudnn.BLOCK_SPARSE))
    ours, upstream = workload.call(**workload.inputs), torch.randn_like(full)
    torch.testing.assert_close((fp8, full), (ours, ours))
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in (full, ours)))


@pytest.mark.usefixtures("cudnn_api")
@pytest.mark.parametrize(("arch", "reason"), [("sm89", "its kernels need SM90 or newer"), ("sm90", "")])
def test_cudnn_is_skipped_on_older_chips(arch, reason, monkeypatch):
    monkeypatch.setattr(devices, "chip_of", lambda _: devices.parse_arch(arch))
    assert cudnn.BLOCK_SPARSE.why_absent() == reason


def test_flash_attention_4_gets_the_masks_rows_and_columns_as_full_blocks(monkeypatch):
    workload = benchmarks._block_sparse_attention(SHAPE, CPU)

    def as_mask(partial_counts, partial_blocks, counts, blocks, *, block_size):
        assert all(
            x.dtype == torch.int32 and x.is_contiguous() for x in (partial_counts, partial_blocks, counts, blocks)
        )
        assert block_size == (64, 64)
        assert torch.equal(partial_counts, torch.zeros_like(counts))
        listed = torch.arange(blocks.shape[3]) < counts[..., None]
        return torch.zeros_like(workload.inputs["mask"]).scatter_(3, blocks.long(), listed)

    def flash_attn_func(q, k, v, *, block_sparse_tensors, block_sparse_tensors_bwd):
        assert torch.equal(block_sparse_tensors_bwd, block_sparse_tensors.mT)
        return oracle.block_sparse_attention(q, k, v, block_sparse_tensors), None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=flash_attn_func))
    monkeypatch.setitem(sys.modules, "flash_attn.cute.block_sparsity", SimpleNamespace(BlockSparseTensorsTorch=as_mask))
    peer = flash_attention.BLOCK_SPARSE
    torch.testing.assert_close(peer.call(**peer.arrange(**workload.inputs)), workload.call(**workload.inputs))


def test_flashinfer_gets_the_same_mask_and_plans_once(monkeypatch):
    masks = []

    def plan(mask, row_sizes, column_sizes, heads, kv_heads, head_dim, *, q_data_type):
        assert (heads, kv_heads, head_dim, q_data_type) == (SHAPE.heads, SHAPE.heads, SHAPE.head_dim, SHAPE.dtype)
        assert row_sizes.tolist() == column_sizes.tolist() == [[64] * SHAPE.tiles] * heads
        masks.append(mask)

    def run(*qkv):
        assert all(x.is_contiguous() for x in qkv)
        return oracle.block_sparse_attention(*(x.transpose(0, 1)[None] for x in qkv), masks[-1][None])[0].transpose(
            0, 1
        )

    def wrapper(workspace, backend):
        assert (workspace.device, backend) == (CPU, "cake")
        return SimpleNamespace(plan=plan, run=run)

    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(VariableBlockSparseAttentionWrapper=wrapper))
    peer = flashinfer.block_sparse(SHAPE.topk)
    for workload in (benchmarks._block_sparse_attention(SHAPE, CPU) for _ in range(2)):
        inputs, ours = peer.arrange(**workload.inputs), workload.call(**workload.inputs)
        torch.testing.assert_close((peer.call(**inputs), peer.call(**inputs)), (ours, ours))
    assert len(masks) == 2


def test_flashinfer_runs_only_the_forward_and_only_within_its_limit(monkeypatch):
    monkeypatch.setattr(devices, "chip_of", lambda _: devices.parse_arch("sm90"))
    monkeypatch.setitem(sys.modules, "flashinfer.cake_vsa_sm90", SimpleNamespace())
    *others, last = received = on_an_h100("block_sparse_attention")
    *refusals, reason = (peer.why_absent() for each in received for peer in each.peers if "FlashInfer" in peer.name)
    assert ["at most 64 blocks" in each for each in refusals] == [True] * len(others)
    assert (last.shape, last.modes, reason) == ("Wan 14B top 64", (Mode.FORWARD,), "")


@pytest.mark.parametrize("peer", [flash_attention.BLOCK_SPARSE, flashinfer.block_sparse(64)], ids=lambda x: x.name)
@pytest.mark.parametrize(
    ("arch", "reason"), [("sm89", "only on SM90"), ("sm90", "cannot be used"), ("sm100", "only on SM90")]
)
def test_hoppers_peers_need_that_chip_and_their_package(peer, arch, reason, monkeypatch):
    monkeypatch.setattr(devices, "chip_of", lambda _: devices.parse_arch(arch))
    for module in ("flash_attn.cute.block_sparsity", "flashinfer.cake_vsa_sm90"):
        monkeypatch.setitem(sys.modules, module, None)
    assert reason in peer.why_absent()


def test_the_fastvideo_peer_tiles_and_untiles_as_its_kernel_expects(monkeypatch):
    forced = []

    def video_sparse_attn(q, k, v, sizes, q_sizes, topk, block_size, compress_attn_weight):
        forced.append(os.environ["FASTVIDEO_VSA_TRITON"])
        assert q.is_contiguous()
        q, k, v, gate = (x.transpose(1, 2) for x in (q, k, v, compress_attn_weight))
        q_means, k_means, v_means = (oracle.block_mean(x, sizes=sizes).transpose(1, 2) for x in (q, k, v))
        scores = q_means @ k_means.mT * q.shape[-1] ** -0.5
        coarse = (scores.softmax(-1) @ v_means).transpose(1, 2).repeat_interleave(64, dim=1)
        sparse = oracle.block_sparse_attention(q, k, v, oracle.topk_mask(scores, topk), kv_sizes=sizes)
        return (sparse + gate * coarse).transpose(1, 2)

    monkeypatch.setitem(sys.modules, "fastvideo_kernel", SimpleNamespace(video_sparse_attn=video_sparse_attn))
    monkeypatch.delenv("FASTVIDEO_VSA_TRITON", raising=False)
    inputs = SHAPE.inputs(CPU, smooth=False)
    for peer in peers.fastvideo_peers(SHAPE.grid, SHAPE.topk):
        with peer.setting():
            assert SHAPE.checker(**inputs)(peer.call(**inputs)).error < 1e-5
    assert forced == ["0", "1"]
    assert "FASTVIDEO_VSA_TRITON" not in os.environ


def test_fastvideo_without_its_extension_is_not_timed_as_cuda(monkeypatch):
    kernels = SimpleNamespace(_is_sm90=lambda: True, _get_sm90_ops=lambda: (None, None))
    monkeypatch.setitem(sys.modules, "fastvideo_kernel.block_sparse_attn", kernels)
    cuda, triton = peers.fastvideo_peers(SHAPE.grid, SHAPE.topk)
    assert "does not load" in cuda.why_absent()
    assert triton.why_absent() == ""
