import math
from functools import partial

import pytest
import torch

import tileway
from support.memory import allocated_bytes, peak_bytes
from support.routes import DEVICE, HAS_GPU, uncompiled_routes
from support.tensors import assert_same, indices, noise
from tileway.integrations.fastvideo import kernel
from tileway.integrations.fastvideo.kernel import block_sparse_attn_256, block_sparse_attn_sm100a, ops
from tileway.integrations.fastvideo.kernel.triton_kernels.fused_compress_topk import fused_block_mean, fused_topk_mask
from tileway.integrations.fastvideo.kernel.triton_kernels.index import map_to_index
from tileway.measure.accuracy import against_plain, assert_accurate
from tileway.measure.families.vsa.shapes import Shape
from tileway.measure.suites import fastvideo as suite


def tensors(names, tokens, heads=2):
    return {name: noise(1, heads, tokens, 128) for name in names}


def flipped(*xs):
    return [x.transpose(1, 2) for x in xs]


def plain_means(x, sizes, block):
    sums = x.unflatten(2, (-1, block)).to(torch.promote_types(x.dtype, torch.float32)).sum(3)
    return (sums / sizes[:, None]).to(x.dtype)


def plain_attention(q, k, v, mask, sizes, block=64):
    exists = (torch.arange(block, device=DEVICE) < sizes[:, None]).flatten()
    visible = mask.repeat_interleave(block, -1).repeat_interleave(block, -2) & exists
    scores = (q @ k.mT * 128**-0.5).masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ v, scores.float().logsumexp(-1) / math.log(2)


def coarse_branch(q_means, k_means, v_means):
    scores = q_means @ k_means.mT / 128**0.5
    return scores.softmax(-1) @ v_means, scores


def test_video_sparse_attn_is_accurate(route):
    inputs, sizes, q_sizes = tensors("qg", 128) | tensors("kv", 192), indices([64, 17, 40]), indices([64, 9])

    def coarse(q, k, v):
        return coarse_branch(plain_means(q, q_sizes, 64), plain_means(k, sizes, 64), plain_means(v, sizes, 64))

    mask = tileway.topk_mask(coarse(*(inputs[name] for name in "qkv"))[1], 2)

    def plain(q, k, v, g):
        return plain_attention(q, k, v, mask, sizes)[0] + g * coarse(q, k, v)[0].repeat_interleave(64, 2)

    def ours(q, k, v, g):
        return kernel.video_sparse_attn(q, k, v, sizes, q_sizes, 2, 4, g)

    assert_accurate(against_plain(ours, plain, inputs))


@pytest.mark.parametrize("suffix", ["", "_bshd"])
@pytest.mark.parametrize("block", [64, 128, 256])
def test_a_replay_of_the_stages_has_the_same_bits_and_calls(monkeypatch, block, suffix):
    blocks, heads = (16, 8) if HAS_GPU else (2, 1)  # enough means on a GPU for another order of summing to show
    qkv, sizes = list(tensors("qkv", blocks * block, heads).values()), indices([block, 23] * (blocks // 2))
    if suffix:
        given = [x.contiguous() for x in flipped(*qkv)]
        means = ((x.unflatten(1, (-1, block)).float().sum(2) / sizes[:, None, None]).bfloat16() for x in given)
        coarse, scores = coarse_branch(*(x.contiguous() for x in flipped(*means)))
    else:
        given, (coarse, scores) = qkv, coarse_branch(*(fused_block_mean(x, sizes, block) for x in qkv))
    sparse, _ = kernel.block_sparse_attn(*qkv, fused_topk_mask(scores, 1), sizes)

    calls, names = [], ["fused_topk_mask", "block_sparse_attn" + ("" if block == 64 else f"_{block}{suffix}")]
    for name in names:
        original = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *args, name=name, call=original: calls.append(name) or call(*args))
    out = getattr(ops, f"video_sparse_attn{suffix}")(*given, sizes, sizes, 1, block)
    assert calls == names
    assert_same(out.transpose(1, 2) if suffix else out, sparse + coarse.repeat_interleave(block, 2))


@uncompiled_routes
def test_every_form_of_a_mask_gives_the_same_with_lse_in_base_2(route):
    qkv, sizes, mask = tensors("qkv", 256, 1), indices([128, 70]), indices([[[1, 0], [1, 1]]]).bool()
    attend = partial(block_sparse_attn_256.block_sparse_attn_128, logical_block_map_128=mask)
    ours, plain = partial(attend, logical_variable_block_sizes_128=sizes), partial(plain_attention, block=128)
    assert_accurate(against_plain(ours, partial(plain, mask=mask, sizes=sizes), qkv, backward=False))
    out, lse = ours(**qkv)
    listed = indices([[[[0, 99, -1], [1, 0, 7]]]]), indices([[[1, 2]]], torch.int64)
    assert_same(kernel.block_sparse_attn(*qkv.values(), mask.float(), sizes), (out, lse))
    assert_same(block_sparse_attn_sm100a.block_sparse_attn_sm100a(*qkv.values(), *listed, sizes), (out, lse))
    assert block_sparse_attn_sm100a.is_supported(qkv["q"], sizes) == HAS_GPU


def test_an_index_out_of_range_is_not_passed_over():
    call = *tensors("qkv", 64, 1).values(), indices([[[[1]]]]), indices([[[1]]]), indices([64])
    if HAS_GPU:
        assert kernel.block_sparse_attn_from_indices(*call)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match="q2k_idx"):
            kernel.block_sparse_attn_from_indices(*call)


def test_counts_out_of_range_are_named_where_values_are_read(monkeypatch):
    monkeypatch.setenv("TILEWAY_CHECK", "1")
    qkv, sizes = tensors("qkv", 64, 1).values(), indices([64])
    for count in (-1, 2):
        with pytest.raises(ValueError, match=rf"q2k_num must lie in \[0, 1\], got {count}"):
            kernel.block_sparse_attn_from_indices(*qkv, indices([[[[0]]]]), indices([[[count]]]), sizes)
    with pytest.raises(ValueError, match=r"q_variable_block_sizes must lie in \[0, 64\], got 65"):
        kernel.video_sparse_attn(*qkv, sizes, sizes + 1, 1)


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [
        (65, 30, "cu_seqlens_q gives sequence 0 65 tokens.* 64"),
        (30, 31, "cu_seqlens_kv gives sequence 0 31 tokens.* 30"),
        (30, 29, "cu_seqlens_kv gives sequence 0 29 tokens.* 30"),
        (30, 71, r"cu_seqlens_kv must ascend within \[0, 70\]"),
    ],
)
def test_packed_sequences_must_fit_their_blocks(monkeypatch, queries, keys, message):
    monkeypatch.setenv("TILEWAY_CHECK", "1")
    x, lists = noise(70, 1, 128), ([indices([[[[0]]]])], [indices([[[1]]])], [indices([30])])
    with pytest.raises(ValueError, match=message):
        kernel.block_sparse_attn_varlen(x, x, x, indices([0, queries]), indices([0, keys]), *lists)


def test_map_to_index():
    found = map_to_index(indices([[0, 1, 1], [0, 0, 0], [1, 0, 1]]).bool())
    assert_same(found, (indices([[1, 2, -1], [-1, -1, -1], [0, 2, -1]]), indices([2, 0, 2])))


def test_a_mean_takes_in_the_padding_both_ways():
    x = torch.ones(1, 1, 128, 8, device=DEVICE, requires_grad=True)
    mean = fused_block_mean(x, indices([16, 64]), 64)
    mean.sum().backward()
    assert (mean[0, 0, :, 0].tolist(), x.grad[0, 0, 63::64, 0].tolist()) == ([4, 1], [1 / 16, 1 / 64])


def test_packed_sequences_attend_within_themselves():
    sizes, offsets = [indices([64, 5]), indices([30])], indices([0, 69, 99])
    masks = indices([[[[0, 1], [1, 1]]]]).bool(), indices([[[[1]]]]).bool()
    lists = list(zip(*map(map_to_index, masks), strict=True))

    def ours(q, k, v):
        return kernel.block_sparse_attn_varlen(q, k, v, offsets, offsets, *lists, sizes)

    def plain(**qkv):
        parts = []
        for rows, mask, own in zip((slice(69), slice(69, 99)), masks, sizes, strict=True):
            places = kernel.get_non_pad_index(own, 64)
            padded = (x.new_zeros(64 * len(own), 1, 128).index_copy(0, places, x[rows])[None] for x in qkv.values())
            parts.append(plain_attention(*flipped(*padded), mask, own)[0].transpose(1, 2)[0, places])
        return torch.cat(parts)

    assert_accurate(against_plain(ours, plain, {name: noise(99, 1, 128) for name in "qkv"}))


def test_the_metadata_tiles_as_tileway_does():
    layout, meta = tileway.TileLayout((5, 7, 9), (2, 8, 8)), kernel.build_vsa_metadata((5, 7, 9), (2, 8, 8), DEVICE)
    x = torch.arange(315, device=DEVICE)[None]
    assert_same(layout.tile(x)[:, meta["non_pad_index"]], x[:, meta["tile_partition_indices"]])
    assert_same(meta["tile_partition_indices"][meta["reverse_tile_partition_indices"]], x[0])
    assert_same(meta["variable_block_sizes"], layout.sizes(DEVICE))
    assert (meta["num_tiles"], meta["max_block_size"]) == ((3, 1, 2), 128)


def test_metadata_made_in_inference_mode_serves_training():
    with torch.inference_mode():
        kernel.build_vsa_metadata((2, 3, 11), device=DEVICE)
    meta = kernel.build_vsa_metadata((2, 3, 11), device=DEVICE)
    assert not any(x.is_inference() for x in meta.values() if isinstance(x, torch.Tensor))


def test_the_metadata_needs_three_extents():
    with pytest.raises(ValueError, match="dit_seq_shape"):
        kernel.build_vsa_metadata((8, 8), device=DEVICE)


@pytest.mark.parametrize("seq_dim", [1, 2])
def test_the_sum_reuses_its_input_unless_autograd_tracks_it(seq_dim):
    coarse, sparse, gate = (noise(2, n, 3, 8).transpose(1, seq_dim).contiguous() for n in (2, 128, 128))
    expected = (sparse.float() + gate.float() * coarse.repeat_interleave(64, seq_dim)).bfloat16()
    tracked = sparse.clone().requires_grad_()
    assert_same(ops._combine_coarse_sparse(coarse, tracked, gate, 64, seq_dim), expected)
    assert_same(tracked, sparse)
    out = ops._combine_coarse_sparse(coarse.requires_grad_(), sparse, gate, 64, seq_dim)
    assert (out.data_ptr(), out.requires_grad) == (sparse.data_ptr(), True)
    assert_same(out, expected)
    with pytest.raises(ValueError, match="compress_attn_weight"):
        ops._combine_coarse_sparse(coarse, sparse, gate.transpose(1, 2), 64, seq_dim)
    with pytest.raises(ValueError, match="out_s"):
        ops._combine_coarse_sparse(coarse, sparse, gate, 32, seq_dim)


@pytest.mark.gpu
def test_without_grad_it_peaks_below_two_outputs_and_never_syncs():
    (q, k, v, gate), sizes = tensors("qkvg", 4096, 8).values(), indices([64] * 64)
    call = partial(kernel.video_sparse_attn, q, k, v, sizes, sizes, 8, (4, 4, 4), gate)
    call()
    assert peak_bytes(call) < 2 * q.nbytes
    assert allocated_bytes(partial(ops._combine_coarse_sparse, q[:, :, :64], k, gate, 64, 2)) == 0
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"block_size": 3}, "block_size"),
        ({"k": noise(1, 1, 128, 128)}, r"k must have shape \(1, 2, 128, 128\).* got \(1, 1, 128, 128\)"),
        ({"block_size": 256}, "divisible"),
        ({"q_variable_block_sizes": indices([64])}, "q_variable_block_sizes"),
        ({"compress_attn_weight": noise(1, 128, 2, 128)}, "compress_attn_weight"),
    ],
)
def test_a_bad_argument_is_named(change, name):
    sizes = dict.fromkeys(("variable_block_sizes", "q_variable_block_sizes"), indices([64, 64]))
    with pytest.raises(ValueError, match=name):
        kernel.video_sparse_attn(**(tensors("qkv", 128) | sizes | change), topk=1)


@pytest.mark.parametrize("name", ["FASTVIDEO_VSA_TRITON", "FASTVIDEO_KERNEL_VSA_FORCE_TRITON"])
def test_its_switches_force_triton_for_these_calls_alone(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    x, mask = noise(1, 1, 64, 64, dtype=torch.float32).cpu(), torch.ones(1, 1, 1, 1, dtype=torch.bool)
    with pytest.raises(tileway.RouteError, match="forces triton"):
        kernel.block_sparse_attn(x, x, x, mask, torch.tensor([64]))
    with tileway.use_route("reference"):
        out, _ = kernel.block_sparse_attn(x, x, x, mask, torch.tensor([64]))
    assert_same(out, flipped(tileway.block_sparse_attention(*flipped(x, x, x), mask))[0])


def test_it_traces_as_one_graph():
    qkv, sizes = tensors("qkv", 128).values(), indices([64, 9])
    compiled = torch.compile(kernel.video_sparse_attn, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*qkv, sizes, sizes, 1), kernel.video_sparse_attn(*qkv, sizes, sizes, 1))


def test_the_benchmark_checks_what_it_times(monkeypatch):
    monkeypatch.setattr(suite, "SMALL", Shape("small", (5, 6, 9), 1, 0.8, 64, torch.float32))
    (benchmark,) = suite.SUITE.benchmarks(torch.device("cpu"))
    workload = benchmark.prepare(torch.device("cpu"))
    out = workload.call(**workload.inputs)
    assert (workload.check(out).ok, workload.check(out.roll(1, 2)).ok) == (True, False)
