"""What the VSA family gives to `bench`: its check of a result, its peers, and records that a child can receive."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tileway
from support.benchmarks import on_an_h100
from tileway.measure.families.vsa import oracle, peers, shapes
from tileway.measure.families.vsa.cases import CASES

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
    counts = [(shape.tiles, shape.topk) for shape in (shapes.WAN_1_3B, shapes.WAN_14B, shapes.H3)]
    assert counts == [(624, 125), (1440, 144), (660, 66)]


@pytest.mark.parametrize("op", CASES)
def test_the_gpu_records_reach_a_child(op):
    received = on_an_h100(op)
    assert len({(benchmark.shape, benchmark.values) for benchmark in received}) == len(received)
    for benchmark in received:
        assert {name for target in benchmark.targets for name in target.peers} <= {p.name for p in benchmark.peers}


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
