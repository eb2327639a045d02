"""Split calls in graphs and on several streams. Their blocks meet through scratch memory and counters."""

import pytest
import torch

import tileway
from support.decode import FP8, NEW, assert_near, assert_same_cache, attention, by_hand, head_scales, logits
from support.launches import at_once, captured, launches
from support.routes import fast_routes, only
from support.tensors import assert_same, indices, noise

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


@only("cubin")
@pytest.mark.parametrize("options", [{}, {"page": 16, "cache": FP8, "transposed": True, "dim": 96}], ids=str)
def test_the_write_is_part_of_the_one_launch(options):
    assert len(launches(long_call(tokens=20, q_lengths=[20, 3], append=True, **head_scales(2), **options))) == 1


@pytest.mark.parametrize(("page", "cache"), [(None, None), (16, FP8)], ids=str)
def test_a_serving_loop(page, cache):
    """Drafts of any length cross pages and splits. The last sequence is a padding row."""
    lengths, counts = indices([245, 3, 1000, 0]), indices([3, 3, 3, 3])
    sample = attention(1100, batch=4, tokens=3, page=page, cache=cache, append=True, **head_scales(2))
    sample = sample.given(lengths=lengths, q_lengths=counts)
    graph, results = captured(sample)
    for step in range(16):
        counts.copy_(indices([3, step % 4, 1 + step % 3, 3]))
        lengths[:3] += counts[:3]
        for name in ("q", *NEW):
            sample.inputs[name].copy_(noise(*sample.inputs[name].shape))
        written = by_hand(sample)
        graph.replay()
        assert_same_cache(sample, written)
        assert_near(results, written.truth())
        assert_same(results, written())


@fast_routes
@pytest.mark.parametrize(("keys", "first"), [(70, 40), (4096, 250), (4096, 4000)])
def test_a_chain_of_calls_that_each_read_what_the_one_before_wrote(keys, first):
    """Nothing stands between the launches, so each may start while the one before still runs."""
    sample = attention(keys, heads=(2, 2), append=True)
    other, steps = sample.mapped(torch.clone), [indices([first + step, step + 1]) for step in range(20)]

    def chain(each, pause=lambda: None):
        x = each.inputs["q"]
        for lengths in steps:
            x = each(v_new=x, lengths=lengths, return_lse=False)
            pause()
        return x

    graph, result = captured(lambda: chain(sample))
    for _ in range(3):
        sample.overwrite(attention(keys, heads=(2, 2), append=True))
        other.overwrite(sample)
        graph.replay()
        assert_same(result, chain(other, torch.cuda.synchronize))
        assert_same_cache(sample, other)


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
