"""Streams, graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.launches import at_once, captured
from support.operations import in_every_form, in_every_form_of_cubins
from support.routes import fast_routes, only
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("route", "deterministic")


@pytest.mark.gpu
@fast_routes
@in_every_form
def test_a_graph_replays_on_new_values_masks_and_sizes(draw):
    sample, graph = draw(), torch.cuda.CUDAGraph()
    sample.results()  # Triton cannot load a kernel during a capture
    with torch.cuda.graph(graph):
        results = sample.results()
    for other in (draw(), draw()):
        sample.overwrite(other)
        graph.replay()
        assert_same(results, other.results())


@pytest.mark.gpu
@in_every_form
def test_work_goes_to_the_current_stream(draw):
    sample, other, stream = draw(), draw(), torch.cuda.Stream()
    expected = other.results()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        sample.results()  # fills this stream's memory pool, since a new allocation could synchronize
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would now read the old values
        sample.overwrite(other)
        results = sample.results()
    stream.synchronize()
    assert_same(results, expected)


@pytest.mark.gpu
@fast_routes
@in_every_form
def test_streams_at_once(draw):
    samples = [draw() for _ in range(3)]
    expected = [sample.results() for sample in samples]
    assert_same(at_once([sample.results for sample in samples], rounds=5), [[each] * 5 for each in expected])


@pytest.mark.gpu
@only("cubin")  # Other routes call cuBLAS, whose workspace such graphs share.
@in_every_form_of_cubins
def test_graphs_captured_on_one_stream_replay_at_once(draw):
    def replayer(sample):
        graph, results = captured(sample.results)
        return lambda: graph.replay() or {name: x.clone() for name, x in results.items()}

    samples = [draw() for _ in range(3)]
    expected = [sample.results() for sample in samples]
    assert_same(at_once([replayer(sample) for sample in samples], rounds=5), [[each] * 5 for each in expected])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@fast_routes
@in_every_form
def test_the_host_never_waits(sample):
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = sample.results()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, sample.results())


@pytest.mark.heavy  # nor is the interpreter safe in threads
@in_every_form
def test_several_threads_at_once(draw):
    samples = [draw() for _ in range(4)]
    expected = [sample.results() for sample in samples]
    with ThreadPoolExecutor(len(samples)) as pool:
        results = list(pool.map(lambda sample: sample.results(), samples * 3))
    assert_same(results, expected * 3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@in_every_form
def test_a_device_that_is_not_the_current_one(sample):
    moved = sample.moved("cuda:1")
    assert_same(moved.results(), {name: x.to("cuda:1") for name, x in sample.results().items()})
    assert torch.cuda.current_device() == 0
