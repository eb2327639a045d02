"""`TilewayAttention` against a stand-in for ComfyUI."""

import inspect
import logging
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tileway
from support.comfyui_stand_in import Block, Model, backend
from tileway.integrations.comfyui import NODE_CLASS_MAPPINGS
from tileway.integrations.comfyui.hook import HOOK

pytestmark = pytest.mark.filterwarnings("error::tileway.RouteWarning")

NODE = NODE_CLASS_MAPPINGS["TilewayAttention"]


def patched(model=None, **inputs):
    return NODE().patch(model or Model(), **{"min_tokens": 8} | inputs)[0]


def hook_of(model):
    return model.model_options["transformer_options"][HOOK]


def qkv(kv_heads=4):
    """As `[batch, heads, seq, dim]`. With as many samples as heads, the axes of a mask could be mixed up."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(4, heads, 20, 8, generator=generator) for heads in (4, kv_heads, kv_heads)]


def merged(x):
    return x.transpose(1, 2).flatten(2)


def sparsities(taken):
    return [each.get("sparsity", 0) for each in taken]


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("extra", [{}, {"scale": 0.1}, {"enable_gqa": True}], ids=str)
def test_every_layout_gives_sdpas_result(skip_reshape, skip_output_reshape, extra):
    given = qkv(2 if "enable_gqa" in extra else 4)
    expected = F.scaled_dot_product_attention(*given, **extra)
    layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape, "_inside_attn_wrapper": True}
    out = hook_of(patched())(None, *(given if skip_reshape else map(merged, given)), 4, **layout, **extra)
    assert_close(out, expected if skip_output_reshape else merged(expected))


def test_v_may_come_with_its_heads_apart():
    q, k, v = qkv()
    out = hook_of(patched())(None, merged(q), merged(k), v.transpose(1, 2), heads=4)
    assert_close(out, merged(F.scaled_dot_product_attention(q, k, v)))


@pytest.mark.parametrize("shape", [(1, 20), (4, 1, 20), (4, 1, 1, 20)], ids=str)
def test_a_mask_of_keys_is_taken(shape):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7
    expected = F.scaled_dot_product_attention(*qkv(), mask.view(-1, 1, 1, 20))
    assert_close(hook_of(patched())(None, *qkv(), 4, mask, None, True, True), expected)


def forward_with(masks, monkeypatch):
    """Checks one forward whose calls have these masks. Gives how often it waited for a value."""
    model, waits = Model(blocks=[Block]), []

    def forward(*args):
        options = args[-1]
        results = [
            options[HOOK](sdpa, *qkv(), 4, each, None, True, True, transformer_options=options) for each in masks
        ]
        return torch.stack(results)

    def sdpa(q, k, v, _heads, mask, *_, **__):
        return F.scaled_dot_product_attention(q, k, v, mask[:, None])

    model.network.forward = forward
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda x: waits.append(x) or bool(x.item()))
    (out,) = patched(model).sample()
    count = len(waits)
    assert_close(out, torch.stack([sdpa(*qkv(), 4, each) for each in masks]))
    return count


def padding(value, samples=1):
    return torch.zeros(samples, 1, 20).masked_fill(
        torch.arange(20) < torch.arange(3, 3 + samples)[:, None, None], value
    )


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("value", [torch.finfo(torch.float16).min, torch.finfo(torch.float32).min, -torch.inf])
def test_a_float_mask_that_only_hides_keys_is_taken_and_read_once(taken, monkeypatch, value, samples):
    assert forward_with([padding(value, samples)] * 3, monkeypatch) == 1
    assert len(taken) == 3


@pytest.mark.parametrize(
    "mask", [padding(-2.0), padding(0.5), torch.full((1, 1, 20), -65504.0), torch.zeros(1, 20, 20)], ids=range(4)
)
def test_any_other_float_mask_stays(monkeypatch, mask):
    with pytest.warns(tileway.RouteWarning, match="a float mask"):
        assert forward_with([mask] * 3, monkeypatch) <= 1


def test_a_second_float_mask_is_not_taken_on_trust(taken, monkeypatch):
    assert forward_with([padding(-torch.inf), padding(-2.0)], monkeypatch) == 1
    assert len(taken) == 1


@pytest.mark.parametrize("min_tokens", [0, 4096])
def test_containers_are_opened(min_tokens):
    given = [merged(x) for x in qkv()]
    containers = [Mock(["peek", "take"], take=Mock(return_value=x)) for x in given]
    assert_close(hook_of(patched(min_tokens=min_tokens))(backend, *containers, 4), backend(*given, 4))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mask": torch.zeros(1, 1, 20)}, "a float mask"),
        ({"mask": torch.ones(20, 20, dtype=torch.bool)}, "a mask for each query"),
        (dict.fromkeys("kv", torch.ones(4, 9, 32)), "cross-attention"),
        (dict.fromkeys("qkv", torch.ones(4, 7, 32)), "fewer tokens than min_tokens"),
        ({"v": torch.ones(4, 20, 12)}, "differ in batch, heads or head size"),
        ({"q": torch.ones(4, 20, 32, requires_grad=True)}, "gradients"),
        ({"low_precision_attention": False}, "high precision"),
        ({"attn_precision": torch.float32}, "high precision"),
        ({"window": 3}, "the unknown argument window"),
    ],
)
@pytest.mark.parametrize("is_chained", [False, True])
def test_a_call_that_stays_is_passed_on_as_it_came(changes, reason, is_chained):
    model, func, received = Model(), Mock(), []
    if is_chained:
        model.model_options["transformer_options"][HOOK] = lambda f, **rest: received.append(f) or f(**rest)
    hook = hook_of(patched(model))
    arguments = dict(zip("qkv", map(merged, qkv()), strict=True)) | {"heads": 4} | changes
    assert hook(func, **arguments) is func.return_value
    assert received == [func] * is_chained
    assert {name: id(x) for name, x in func.call_args.kwargs.items()} == {name: id(x) for name, x in arguments.items()}
    assert reason in str(hook.report)


@pytest.mark.parametrize(("dense_until", "dense_steps"), [(0, 0), (0.2, 1), (0.3, 2), (1, 5)])
def test_the_first_steps_of_every_run_are_dense(taken, dense_until, dense_steps):
    model = patched(Model(blocks=[Block]), sparsity=0.5, dense_until=dense_until, dense_layers="")
    assert torch.equal(model.sample(5), model.sample(5))
    assert sparsities(taken) == 2 * ([0] * dense_steps + [0.5] * (5 - dense_steps))


def test_blocks_are_counted_through_all_lists_but_an_adapters(taken):
    model = Model(double_blocks=[Block] * 2, vace_blocks=[Block], single_blocks=[Block] * 3)
    patched(model, sparsity=0.5, dense_until=0, dense_layers=" 1,-3  -1", precision="int8").sample(block_index=1)
    assert sparsities(taken) == [0.5, 0, 0.5, 0, 0.5, 0]
    assert {each["precision"] for each in taken} == {"int8"}


def test_a_model_with_no_known_blocks_goes_by_comfyuis_index(taken):
    with pytest.warns(UserWarning, match="no list of blocks in Network"):
        model = patched(Model(stages=[Block]), sparsity=0.5, dense_until=0, dense_layers=(0, -1))
    for index, kind in ((0, "double"), (1, "double"), (2, "double"), (0, "single")):
        model.sample(block_index=index, total_blocks=3, block_type=kind)
    assert sparsities(taken) == [0, 0.5, 0, 0.5]


@pytest.mark.parametrize(("is_flipped", "text"), [(False, (5, 0)), (True, (0, 5))])
def test_single_stream_blocks_have_the_text_of_the_double_ones(taken, is_flipped, text):
    double = type("DoubleStreamBlock", (Block,), {"__module__": "comfy.ldm.flux.layers", "flipped_img_txt": is_flipped})
    model = Model(double_blocks=[double], single_blocks=[Block])
    patched(model, sparsity=0.5, dense_until=0, dense_layers="").sample()
    assert [(each["prefix"], each["suffix"]) for each in taken] == [text, text]


def test_the_original_is_untouched_even_after_an_error(taken):
    model = Model()
    first, second, _ = model.network.blocks
    own = first.forward = partial(first.forward)
    clone = patched(model)
    assert_close(clone.sample(), model.sample())
    assert len(taken) == 3
    second.self_attn.forward = Mock(side_effect=InterruptedError)
    with pytest.raises(InterruptedError):
        clone.sample()
    assert [vars(block).get("forward") for block in model.network.blocks] == [own, None, None]


def test_a_second_node_takes_the_place_of_the_first(taken, caplog):
    with caplog.at_level(logging.INFO, "tileway"):
        patched(patched(min_tokens=0, precision="int8"), measure=True).clone().sample(2)
    assert [each["precision"] for each in taken] == ["full"] * 6
    summary, table = caplog.messages
    assert summary == (
        "TilewayAttention: 6 attention calls ran on tileway, 0 of them sparse; "
        "6 stayed with ComfyUI for: cross-attention"
    )
    assert table.splitlines()[3].split() == ["blocks.2", "2", "0", "2", "0.00%", "0.00%", "cross-attention"]


@pytest.mark.parametrize("reason", ["fewer tokens than min_tokens", "a later node replaced"])
def test_a_run_that_never_reaches_tileway_is_reported_once(reason):
    model = patched(min_tokens=4096)
    if "later" in reason:
        del model.model_options["transformer_options"][HOOK]
    with pytest.warns(tileway.RouteWarning, match=f"TilewayAttention: no attention call .*{reason}"):
        model.sample()
    model.sample()


def test_graphs_that_lack_the_hook_are_dropped(taken, monkeypatch):
    model, reset = patched(), Mock()
    monkeypatch.setattr(torch.compiler, "reset", reset)
    model.wrappers["apply_model"]["torch.compile"] = []
    forward = model.network.forward
    model.network.forward = lambda *args: forward(*args[:-1], args[-1] if reset.called else {})
    model.sample(2), model.sample(2)
    assert (reset.call_count, len(taken)) == (1, 12)


@pytest.mark.parametrize(
    "inputs",
    [
        {"precision": "fp8"},
        {"sparsity": 1.0},
        {"dense_until": -0.1},
        {"dense_layers": "first"},
        {"dense_layers": "0-2"},
        {"dense_layers": "3"},
        {"min_tokens": -1},
    ],
    ids=str,
)
def test_a_bad_input_is_named(inputs):
    with pytest.raises(ValueError, match=next(iter(inputs))):
        patched(**inputs)


def test_the_editor_shows_the_functions_inputs_and_defaults():
    model, *others = {**NODE.INPUT_TYPES()["required"], **NODE.INPUT_TYPES()["optional"]}.items()
    parameters = inspect.signature(getattr(NODE(), NODE.FUNCTION)).parameters
    assert (model, NODE.RETURN_TYPES) == (("model", ("MODEL",)), ("MODEL",))
    assert {name: spec[1]["default"] for name, spec in others} == {
        name: each.default for name, each in parameters.items() if name != "model"
    }
