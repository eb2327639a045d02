"""Split calls in graphs and on several streams. Their blocks meet through scratch memory and counters."""

import pytest
import torch

import tileway
from support.decode import FP8, assert_near, attention, logits
from support.launches import at_once, captured, launches
from support.routes import fast_routes, only
from support.tensors import assert_same, noise

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route")]


def long_call(lengths=(4000, 700), **options):
    return attention(4096, list(lengths), **options)


@fast_routes
@pytest.mark.parametrize("page", [None, 16])
def test_a_split_call_is_one_kernel_after_at_most_one_memset(page):
    *before, kernel = launches(long_call(page=page))
    assert "decode" in kernel or "attention" in kernel
    assert ["Memset" in name or "FillFunctor" in name for name in before] in ([], [True])


@only("cubin")
@pytest.mark.parametrize("page", [None, 16])
def test_a_transposed_fp8_cache_with_every_option_is_one_launch(page):
    scales = {"k_scale": noise(1), "v_scale": noise(1), "sinks": logits(4, torch.bfloat16)}
    sample = long_call(starts=[5, 0], page=page, transposed=True, cache=FP8, index=torch.int64, **scales)
    assert len(launches(sample)) == 1


@fast_routes
def test_a_replay_follows_lengths_starts_pages_and_scales():
    def draw(lengths, starts):
        return long_call(lengths, starts=starts, page=16, sinks=logits(4), k_scale=noise(1), v_scale=noise(1))

    sample = draw([5, 9], [0, 0])
    graph, results = captured(sample)
    for lengths, starts in (([4096, 0], [0, 0]), ([1, 257], [0, 0]), ([3000, 4096], [2990, 100]), ([600, 2], [0, 1])):
        sample.overwrite(draw(lengths, starts))
        graph.replay()
        assert_near(results, sample.truth())
        assert_same(results, sample())


@fast_routes
def test_a_replay_recovers_from_a_length_out_of_range():
    sample = long_call()
    expected, (graph, results) = sample(), captured(sample)
    sample.options["lengths"].neg_()
    graph.replay()
    assert results[0].isnan().all()
    sample.options["lengths"].neg_()
    graph.replay()
    assert_same(results, expected)


@fast_routes
def test_streams_at_once():
    samples = [long_call(), long_call([1500, 4096]), long_call([300, 2000])]
    expected = [sample() for sample in samples]
    assert_same(at_once(samples, rounds=20), [[each] * 20 for each in expected])


@fast_routes
def test_graphs_captured_on_one_stream_replay_at_once():
    def replayer(sample):
        graph, results = captured(lambda: [sample()[0] for _ in range(5)])
        return lambda: graph.replay() or torch.stack(results)

    samples = [long_call(), long_call([1500, 4096])]
    expected = [torch.stack([sample()[0]] * 5) for sample in samples]
    assert_same(at_once([replayer(sample) for sample in samples], rounds=10), [[each] * 10 for each in expected])


@fast_routes
@pytest.mark.parametrize("keys", [70, 4096])
def test_a_chain_of_calls_that_each_read_the_one_before(keys):
    sample = attention(keys, [keys, keys // 2], v_scale=8)

    def chain(pause=lambda: None):
        q = sample.inputs["q"]
        for _ in range(10):
            for _ in range(2):
                q, lse = sample(q=q)
                pause()
            q, lse = tileway.merge_attention(q[None], lse[None])
            pause()
        return q, lse

    graph, results = captured(chain)
    for _ in range(3):
        sample.inputs["q"].copy_(noise(*results[0].shape))
        graph.replay()
        assert_same([results, chain()], [chain(torch.cuda.synchronize)] * 2)
