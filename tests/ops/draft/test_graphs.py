"""Drafting in graphs and on side streams."""

import pytest
import torch

from support.draft import assert_follows, attention, markov
from support.launches import at_once, captured
from support.routes import fast_routes
from support.tensors import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route"), fast_routes]


def test_a_replay_follows_slots_and_windows_and_gives_the_same_bits():
    sample = attention([0, 0, 0])
    graph, out = captured(sample)
    for lasts in ([1, 128, 900_000], [255, 62, 127], [63, 64, 126], [-1, 5000, -1]):
        sample.overwrite(attention(lasts, holes=0.1))
        graph.replay()
        assert_follows(out, sample.truth())
        assert_same(out, sample())


def test_side_streams_at_once():
    samples = [attention([1, 900_000]), attention([255, 64]), markov()]
    expected = [sample() for sample in samples]
    assert_same(at_once(samples, rounds=10), [[each] * 10 for each in expected])


@pytest.mark.parametrize(
    ("draw", "name"), [(attention, "q"), (lambda: markov(3, 20_001), "base")], ids=["attention", "markov"]
)
def test_a_chain_of_calls_that_each_read_the_one_before(draw, name):
    sample = draw()

    def chain(pause=lambda: None):
        x = sample.tensors[name]
        for _ in range(20):
            x = sample(**{name: x})
            pause()
        return x

    graph, out = captured(chain)
    for _ in range(3):
        sample.overwrite(draw())
        graph.replay()
        assert_same([out, chain()], [chain(torch.cuda.synchronize)] * 2)


def test_a_captured_loop_that_feeds_each_token_to_the_next_step():
    sample = markov(entries=333, index=torch.int64)

    def tokens(logits):
        drafted = [sample.options["prev"]]
        for _ in range(7):
            drafted.append(logits(sample.given(prev=drafted[-1])).argmax(-1))
        return drafted

    graph, drafted = captured(lambda: tokens(lambda step: step()))
    sample.overwrite(markov(entries=333, index=torch.int64))
    graph.replay()
    assert_same(drafted, tokens(lambda step: step.truth().float()))
