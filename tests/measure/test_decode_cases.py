"""What decode and draft give to `bench`: peers that do the same work, and records that a child can receive."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from support.benchmarks import on_an_h100
from tileway.measure.bench import _warm_up
from tileway.measure.cases import Mode
from tileway.measure.families.decode import benchmarks, peers

CPU = torch.device("cpu")
SHAPE = benchmarks.Shape(batch=3, heads=8, kv_heads=2, keys=64)


@pytest.mark.parametrize("op", ["decode_attention", "merge_attention", "draft_attention", "markov_logits"])
def test_the_gpu_records_reach_a_child(op):
    for benchmark in on_an_h100(op):
        assert Mode.GRAPH in benchmark.modes
        assert "," not in benchmark.shape  # `--shape` could not name it
        for target in benchmark.targets:
            assert target.mode in benchmark.modes
            assert set(target.peers) <= {peer.name for peer in benchmark.peers}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 has no flash attention for grouped heads on a CPU")
def test_sdpa_gets_its_own_layout_and_the_same_work():
    workload = benchmarks._contiguous(SHAPE, CPU)
    assert peers.FLASH.arrange(**workload.inputs)["k"].is_contiguous()
    with peers.FLASH.setting():
        assert _warm_up(peers.FLASH, workload, Mode.GRAPH)[1] < benchmarks.WRONG
    assert _warm_up(peers.KEY_COPY, workload, Mode.GRAPH)[2] == workload.inputs["k"].nbytes


def test_the_pages_are_shuffled_and_hold_the_contiguous_cache():
    workload = benchmarks._paged(SHAPE, CPU)
    call = partial(workload.call, **workload.inputs)
    assert workload.check(call()).ok
    assert not workload.check(call(page_table=torch.arange(12).view(3, 4))).ok
    assert torch.equal(_warm_up(replace(peers.CONTIGUOUS, yardstick=True), workload, Mode.GRAPH)[0](), call())


def test_the_bf16_peer_holds_the_values_of_the_fp8_cache():
    workload = benchmarks._contiguous(SHAPE, CPU, cache=torch.float8_e4m3fn)
    out, widened = workload.call(**workload.inputs), peers.BF16_CACHE.arrange(**workload.inputs)
    assert workload.check(out).ok
    assert widened["v"].dtype == torch.bfloat16
    assert torch.equal(workload.call(**widened), out)


def test_ten_caches_hold_the_keys_of_the_long_one():
    workload = benchmarks._contiguous(benchmarks.Shape(1, 8, 2, 70), CPU)
    q, k, v = workload.inputs.values()
    out = workload.call(**peers.TEN_CACHES.arrange(q=q, k=k, v=v))
    torch.testing.assert_close(out[-1:], workload.call(q, k[:, -7:], v[:, -7:]))
