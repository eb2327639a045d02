"""What decode and draft give to `bench`: peers that do the same work, and records that a child can receive."""

import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import tileway
from support.benchmarks import on_an_h100
from tileway.measure.accuracy import relative_error
from tileway.measure.bench import _warm_up
from tileway.measure.cases import Mode, Peer, cases_of
from tileway.measure.dense import FLASH
from tileway.measure.families.decode import benchmarks
from tileway.measure.timing import MAX_HOST_CALLS
from tileway.routing import operations

CPU = torch.device("cpu")
SHAPE = benchmarks.Shape(batch=3, heads=8, kv_heads=2, keys=64)


@pytest.mark.parametrize("op", ["decode_attention", "merge_attention", "draft_attention", "markov_logits"])
def test_the_gpu_records_reach_a_child(op):
    for benchmark in on_an_h100(op):
        assert (Mode.HOST if benchmark.shape.startswith("growing") else Mode.GRAPH) in benchmark.modes
        assert "," not in benchmark.shape  # `--shape` could not name it
        for target in benchmark.targets:
            assert target.mode in benchmark.modes
            assert set(target.peers) <= {peer.name for peer in benchmark.peers}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 has no flash attention for grouped heads on a CPU")
def test_sdpa_gets_its_own_layout_and_the_same_work():
    workload = benchmarks._contiguous(SHAPE, CPU)
    assert FLASH.arrange(**workload.inputs)["k"].is_contiguous()
    with FLASH.setting():
        assert _warm_up(FLASH, workload, Mode.GRAPH)[1].error < benchmarks.WRONG
    assert _warm_up(benchmarks.KEY_COPY, workload, Mode.GRAPH)[2] == workload.inputs["k"].nbytes


def test_the_pages_are_shuffled_and_hold_the_contiguous_cache():
    workload = benchmarks._paged(SHAPE, CPU)
    call = partial(workload.call, **workload.inputs)
    assert workload.check(call()).ok
    assert not workload.check(call(page_table=torch.arange(12).view(3, 4))).ok
    assert torch.equal(_warm_up(replace(benchmarks.CONTIGUOUS, yardstick=True), workload, Mode.GRAPH)[0](), call())


def test_flashinfer_plans_once_and_reads_the_same_pages(monkeypatch):
    plans = []

    class Wrapper:
        def __init__(self, workspace, kv_layout, use_tensor_cores):
            assert (workspace.dtype, kv_layout, use_tensor_cores) == (torch.uint8, "NHD", True)

        def plan(self, indptr, indices, last_page_len, heads, kv_heads, dim, page_size, q_data_type):
            assert (heads, kv_heads, dim, page_size, q_data_type) == (8, 2, 128, 16, torch.bfloat16)
            assert {x.dtype for x in (indptr, indices, last_page_len)} == {torch.int32}
            table = torch.stack([indices[start:end] for start, end in pairwise(indptr)])
            plans.append({"page_table": table, "lengths": (indptr.diff() - 1) * page_size + last_page_len})

        def run(self, q, cache):
            return tileway.decode_attention(q[:, None], *cache, **plans[-1])[:, 0]

    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=Wrapper))
    workload = benchmarks._paged(SHAPE, CPU)
    timed, *_ = _warm_up(benchmarks.FLASHINFER, workload, Mode.GRAPH)
    assert torch.equal(timed(), workload.call(**workload.inputs))
    assert (len(plans), benchmarks.FLASHINFER.why_absent()) == (1, "")


@pytest.mark.parametrize("op", ["merge_attention", "draft_attention", "markov_logits"])
def test_a_chain_compiles_to_one_graph(op):
    (peer,) = (each for each in on_an_h100(op)[0].peers if each.name.startswith("compiled"))
    workload, backend = cases_of(operations()[op]).benchmarks(CPU)[0].prepare(CPU), CompileCounter()
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        timed, checked, _ = _warm_up(peer, workload, Mode.GRAPH)
        timed()
    assert (checked.ok, backend.frame_count) == (True, 1)


def test_the_bf16_peer_holds_the_values_of_the_fp8_cache():
    workload = benchmarks._contiguous(SHAPE, CPU, cache=torch.float8_e4m3fn)
    out, widened = workload.call(**workload.inputs), benchmarks.BF16_CACHE.arrange(**workload.inputs)
    assert workload.check(out).ok
    assert widened["v"].dtype == torch.bfloat16
    assert torch.equal(workload.call(**widened), out)


@pytest.mark.parametrize("kind", ["contiguous", "paged", "fp8"])
def test_the_read_only_peer_lacks_only_the_write(kind):
    options = {"cache": torch.float8_e4m3fn} if kind == "fp8" else {}
    prepare = partial(benchmarks._paged if kind == "paged" else benchmarks._contiguous, SHAPE, **options)
    workload = benchmarks._appending(prepare, CPU)
    read_only = benchmarks.READ_ONLY.arrange(**workload.inputs)
    assert workload.inputs.keys() - read_only.keys() == {"k_new", "v_new"}
    assert read_only["lengths"].tolist() == [SHAPE.keys] * SHAPE.batch
    expected = workload.call(**read_only)
    assert workload.check(expected).ok
    assert torch.equal(workload.call(**workload.inputs), expected)


def test_the_draft_is_timed_beside_one_of_16_tokens():
    workload = benchmarks._contiguous(replace(SHAPE, tokens=benchmarks.DRAFT.tokens), CPU)
    out, fewer = workload.call(**workload.inputs), benchmarks.ONE_TOKEN_FEWER.arrange(**workload.inputs)
    assert workload.check(out).ok
    torch.testing.assert_close(workload.call(**fewer), out[:, -16:])


def test_ten_caches_hold_the_keys_of_the_long_one():
    workload = benchmarks._contiguous(benchmarks.Shape(1, 8, 2, 70), CPU)
    q, k, v = workload.inputs.values()
    out = workload.call(**benchmarks.TEN_CACHES.arrange(q=q, k=k, v=v))
    torch.testing.assert_close(out[-1:], workload.call(q, k[:, -7:], v[:, -7:]))


@pytest.mark.parametrize("name", ["growing slice", "growing DynamicCache"])
def test_a_growing_cache_gives_both_sides_one_more_key_on_every_call(name):
    (benchmark,) = (each for each in benchmarks.decode_attention(CPU) if each.shape == name)
    workload, (sdpa,) = benchmark.prepare(CPU), benchmark.peers
    ours, first = Peer("ours", workload.call), benchmarks.SMALL_GROWING.keys
    for contender, axis in ((ours, 1), (sdpa, 2)):
        spy = replace(contender, call=lambda q, k, v: k, yardstick=True)
        call = _warm_up(spy, workload, Mode.HOST)[0]
        caches = [call() for _ in range(MAX_HOST_CALLS)]
        assert [k.shape[axis] for k in caches] == list(range(first + 1, first + 1 + MAX_HOST_CALLS))
        assert {k.data_ptr() for k in caches} == {workload.inputs["k"].data_ptr()}
        assert len({k.stride() for k in caches}) == (1 if name == "growing slice" else MAX_HOST_CALLS)
    assert sdpa.arrange(**workload.steps[5])["k"].is_contiguous() == (name == "growing DynamicCache")
    out, expected = (_warm_up(contender, workload, Mode.HOST)[0]().flatten() for contender in (ours, sdpa))
    assert relative_error(out, expected) < benchmarks.WRONG


def test_the_growing_caches_have_their_targets():
    growing = [each for each in on_an_h100("decode_attention") if each.shape.startswith("growing")]
    assert [[(target.value, target.time) for target in each.targets] for each in growing] == [
        [(1.2, True), (0.8, True)]
    ] * 2
