"""The later layers of a step run the first one's plan, unless anything about their call differs."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import tileway
from support.routes import DEVICE, HAS_GPU
from support.tensors import assert_same, noise
from tileway.integrations.transformers import decode, pages, repeats
from tileway.integrations.transformers.masks import create
from tileway.ops.decode import ops
from tileway.runtime import streams

DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
MASKS = {
    "none": lambda: None,
    "holes": lambda: torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]], device=DEVICE).bool()[:, None, None],
}
masks = pytest.mark.parametrize("make_mask", MASKS.values(), ids=MASKS)


@pytest.fixture(autouse=True)
def judged():
    """Counts the calls that go through the public function."""
    repeats._firsts.clear()
    with patch.object(ops, "call_decode", wraps=ops.call_decode) as spy:
        yield spy


def operands(**changes):
    q, k, v = (noise(2, heads, tokens, 64, dtype=DTYPE) for heads, tokens in ((4, 1), (2, 5), (2, 5)))
    return {"q": q, "k": k, "v": v, "sinks": None, "softcap": None, "scale": None} | changes


def attend(layer, mask, call):
    return decode.attend(SimpleNamespace(layer_idx=layer), mask=mask, **call)


def assert_as_alone(layer, mask, call):
    """A module without a layer's number shares nothing."""
    assert_same(attend(layer, mask, call), attend(None, mask, call))


@masks
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_the_first_layer_of_each_step_is_judged(make_mask, mode, judged):
    mask, layers = make_mask(), [0, 1, 2, 0, 1, 2]  # `create` too makes its masks outside inference mode
    with mode():
        for layer in layers:
            assert_as_alone(layer, mask, operands())
    assert judged.call_count == len(layers) + 2


CHANGES = {
    "scale": lambda: {"scale": 0.5},
    "softcap": lambda: {"softcap": 1.0},
    "sinks": lambda: {"sinks": noise(4, dtype=DTYPE)},
    "heads": lambda: {"q": noise(2, 6, 1, 64, dtype=DTYPE)},
    "strides": lambda: {"v": noise(2, 2, 5, 128, dtype=DTYPE)[..., :64]},
    "alignment": lambda: {"q": noise(513, dtype=DTYPE)[1:].view(2, 4, 1, 64)},
    "dtype": lambda: {name: operands()[name].half() for name in "qkv"},
}


@masks
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_differs_is_judged_and_the_next_like_the_first_is_not(make_mask, change, judged):
    mask = make_mask()
    for layer, call in enumerate([operands(), operands(**change()), operands()]):
        assert_as_alone(layer, mask, call)
    assert judged.call_count == 3 + 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_rewritten_between_two_layers_counts(mode):
    with mode():
        mask = MASKS["holes"]()
        assert_as_alone(0, mask, operands())
        mask[0, ..., 0] = False
        assert_as_alone(1, mask, operands())


def test_a_model_whose_first_attention_comes_late_gets_no_plan_of_an_earlier_model(judged):
    """Steps without a mask have no tensor that tells them apart."""
    pattern = pytest.importorskip("transformers.masking_utils").causal_mask_function
    for layers in ([0, 1], [3, 7, 11]):
        judged.reset_mock()
        assert create(batch_size=2, q_length=1, kv_length=5, q_offset=4, mask_function=pattern) is None
        for layer in layers:
            assert_as_alone(layer, None, operands())
        assert judged.call_count == len(layers) + 1


@pytest.mark.parametrize(
    ("places", "derived"),
    [
        ([(0, None), (7, None)], 2),
        ([(7, None), (7, "a")], 2),
        ([(7, "a"), (7, None)], 2),
        ([(7, "a"), (7, "b")], 2),
        ([(7, "a"), (7, "a")], 1),
        ([(7, None), (7, None)], 1),
    ],
    ids=["two streams", "into a graph", "out of a graph", "two graphs", "one graph", "one stream"],
)
def test_indices_serve_only_the_stream_and_the_graph_that_derived_them(places, derived):
    """Each place is a made-up stream, and the graph that it is being captured into."""
    mask, held = MASKS["holes"](), {"a": {}, "b": {}}
    stand_ins = {
        "current_stream": lambda _: places[layer][0],
        "is_capturing": lambda _: places[layer][1] is not None,
        "held_by_graph": lambda _: held[places[layer][1]],
    }
    with (
        patch.multiple(streams, **stand_ins),
        patch.object(torch.Tensor, "is_cuda", True),
        patch.object(pages, "_derive", wraps=pages._derive) as derive,
    ):
        for layer in range(2):
            attend(layer, mask, operands())
    assert derive.call_count == derived


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [[0, 1], [1]], ids=["a step", "a later layer alone"])
def test_a_graph_follows_its_mask(layers):
    mask, call, graph = MASKS["holes"](), operands(), torch.cuda.CUDAGraph()
    attend(0, mask, call)
    with torch.cuda.graph(graph):
        results = [attend(layer, mask, call) for layer in layers]
    mask[0, ..., 0] = False
    graph.replay()
    assert_same(results, [attend(None, mask, call)] * len(layers))


def test_threads_that_step_at_once():
    def steps(mask, call):
        return [attend(layer, mask, call) for layer in [0, 1, 2] * 5]

    holes = MASKS["holes"]()
    jobs = [(mask, operands(scale=scale)) for mask in (None, holes, holes.flip(0)) for scale in (0.1, 0.2)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(steps, *zip(*jobs, strict=True)))
    assert_same(results, [[attend(None, *job)] * 15 for job in jobs])


def test_a_layer_that_trains_is_left_to_sdpa():
    assert_as_alone(0, None, operands())
    call = operands(q=operands()["q"].requires_grad_())
    assert attend(1, None, call) is None


def test_autocast_casts_in_every_layer():
    with torch.autocast(DEVICE.type, torch.float16):
        for layer in range(2):
            assert_as_alone(layer, None, operands())


def test_an_override_reaches_a_later_layer(judged):
    assert_as_alone(0, None, operands())
    with tileway.use_route("reference"):
        assert_as_alone(1, None, operands())
    assert judged.call_count == 4


def test_the_deterministic_mode_reaches_a_later_layer(judged, request):
    assert_as_alone(0, None, operands())
    request.getfixturevalue("deterministic")
    assert_as_alone(1, None, operands())
    assert judged.call_count == 4


@masks
def test_no_operand_is_kept(make_mask, judged):
    mask, call = make_mask(), operands()
    watched = [weakref.ref(call[name].untyped_storage()) for name in "qkv"]
    attend(0, mask, call)
    judged.reset_mock()
    del call
    assert len(repeats._firsts) == 1
    assert [each() for each in watched] == [None] * 3


def test_nothing_outlives_the_mask():
    mask = MASKS["holes"]()
    assert_as_alone(0, mask, operands())
    assert len(repeats._firsts) == 1
    del mask
    assert not repeats._firsts
