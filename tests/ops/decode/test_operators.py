"""The cache write under torch's tracers, and the operator that release 0.1.0 had."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tileway
from support.decode import FP8, NEW, assert_same_cache, attention, by_hand, head_scales
from support.routes import only
from support.tensors import assert_same, noise
from tileway.ops.decode import ops

pytestmark = pytest.mark.usefixtures("route", "compiler")

READ, APPEND = torch.ops.tileway.decode_attention.default, torch.ops.tileway.decode_attention_append.default
# What a tracer does is the same on every route.
one_route = only("auto")
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.gpu, pytest.mark.slow])]
)


def appending(lengths=(24, 17), **options):
    return attention(24, list(lengths), tokens=3, q_lengths=[3] * (len(lengths) - 1) + [2], append=True, **options)


def compiled(function, backend="aot_eager", **options):
    settings = {"options": {"compile_threads": 1}} if backend == "inductor" else {}
    return torch.compile(function, fullgraph=True, backend=backend, **settings, **options)


def assert_like_eager(sample, call):
    written = by_hand(sample)
    results = call(**sample.inputs, **sample.options)
    assert_same_cache(sample, written)
    assert_same(results, written())


def operator_call(sample):
    """The one operator that the call is traced to, and its arguments."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "tileway":
                seen.append((operator, args))
            return operator(*args, **kwargs or {})

    with Watch():
        sample()
    (call,) = seen
    return call


@pytest.mark.heavy
def test_one_graph_writes_the_cache_and_gives_the_same_bits():
    assert_like_eager(appending(page=4, cache=FP8, **head_scales(2)), compiled(tileway.decode_attention))


@one_route
def test_a_dynamic_graph_serves_another_batch_and_cache():
    graphs = []
    call = compiled(tileway.decode_attention, lambda graph, _: graphs.append(0) or graph, dynamic=True)
    for keys, batch in ((24, 5), (30, 7)):
        assert_like_eager(attention(keys, [keys] * batch, q_lengths=[2] * batch, tokens=3, append=True), call)
    assert len(graphs) == 1


def in_layers(sample, axis=0):
    """Yields the sample with its cache in each layer of one buffer, and that layer. The others must not change."""
    layer = torch.stack([sample.inputs[name].view(torch.uint8) for name in "kv"], axis)
    for place in (1, 0, 2):  # The graph is traced at an offset, and then meets others.
        buffer = torch.stack([layer] * 3).view(sample.inputs["k"].dtype)
        k, v = buffer[place].unbind(axis)
        yield sample.given(k=k, v=v), buffer[place]
        others = buffer.view(torch.uint8)[torch.arange(3) != place]
        assert torch.equal(others, layer.expand_as(others))


@one_route
@backends
@pytest.mark.parametrize("axis", [0, 1], ids=["stacked", "interleaved"])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_k_and_v_may_be_views_of_a_layer_of_one_buffer_made_in_the_graph_or_before(where, axis, backend):
    def inside(kv, **others):
        return tileway.decode_attention(k=kv.select(axis, 0), v=kv.select(axis, 1), **others)

    step = compiled(inside if where == "inside" else tileway.decode_attention, backend)
    for sample, layer in in_layers(appending(), axis):
        call = step if where == "outside" else lambda k, v, kv=layer, **others: step(kv, **others)
        assert_like_eager(sample, call)


@one_route
@backends
def test_a_graph_for_interleaved_inputs_does_not_serve_those_of_two_buffers(backend):
    step, sample = compiled(tileway.decode_attention, backend), appending()
    first, second, third = (torch.stack([sample.inputs["k"], sample.inputs["v"]], 1) for _ in range(3))
    assert_like_eager(sample.given(k=first[:, 0], v=first[:, 1]), step)
    assert_like_eager(sample.given(k=second[:, 0], v=third[:, 1]), step)


@one_route
@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("is_inference", [False, True])
def test_inductor_writes_two_inputs_that_share_a_storage_in_place(is_inference, monkeypatch):
    written, step = set(), compiled(tileway.decode_attention, "inductor")
    monkeypatch.setattr(ops, "increment_version", lambda tensors: written.update(x.data_ptr() for x in tensors))
    with torch.inference_mode(is_inference):
        for sample, _ in in_layers(appending()):
            assert_like_eager(sample, step)
            assert {sample.inputs[name].data_ptr() for name in "kv"} <= written


@one_route
@backends
def test_a_graph_may_view_the_bytes_of_a_layer_as_its_cache(backend):
    def inside(kv, **others):
        return tileway.decode_attention(k=kv[0].view(torch.bfloat16), v=kv[1].view(torch.bfloat16), **others)

    step = compiled(inside, backend)
    for sample, layer in in_layers(appending()):
        assert_like_eager(sample, lambda k, v, kv=layer, **others: step(kv.view(torch.uint8), **others))


@only("reference")
def test_two_inputs_that_share_a_storage_may_differ_in_width():
    sample = appending()
    k, v = sample.inputs["k"], sample.inputs["v"][..., :32]
    first, second = torch.cat([k.flatten(), v.flatten()]).split([k.numel(), v.numel()])
    sample = sample.given(k=first.view_as(k), v=second.view_as(v), v_new=sample.inputs["v_new"][..., :32])
    assert_like_eager(sample, compiled(tileway.decode_attention))


@pytest.mark.parametrize("options", [{}, {"page": 4, "cache": FP8, "window": 2, **head_scales(2)}], ids=["bf16", "fp8"])
def test_two_inputs_that_share_a_storage_get_the_same_bits_on_every_route(options):
    sample, _ = next(in_layers(appending(**options)))
    assert_like_eager(sample, compiled(tileway.decode_attention))


@one_route
@backends
def test_a_graph_may_read_the_old_values_of_a_cache_at_an_offset_or_else_is_refused(backend):
    def step(v, **others):
        before = v.clone()
        return before + tileway.decode_attention(v=v, **others)[0].sum()

    sample, _ = next(in_layers(appending()))
    sample = sample.given(k=sample.inputs["k"].clone())
    before, written = sample.inputs["v"].clone(), by_hand(sample)
    if backend == "inductor" and torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match="cannot write v in place"):
            compiled(step, backend)(**sample.inputs, **sample.options)
        assert_same(sample.inputs["v"], before)
    else:
        compiled(step, backend)(**sample.inputs, **sample.options)
        assert_same_cache(sample, written)


@one_route
@backends
def test_out_may_be_a_slice_of_an_input_at_an_offset(backend):
    sample = attention(24, [24, 17])
    expected, _ = sample()
    step = compiled(lambda rows, **others: tileway.decode_attention(out=rows[1:3], **others)[1], backend)
    for start in (2, 0, 3):
        buffer = expected.new_zeros(8, *expected.shape[1:])
        step(buffer[start : start + 4], **sample.inputs, **sample.options)
        assert_same(buffer[start + 1 : start + 3], expected)
        assert not buffer[: start + 1].any()
        assert not buffer[start + 3 :].any()


@only("reference")
def test_a_compiled_mla_step():
    sample = appending()
    sample = sample.given(v=sample.inputs["k"][..., :32], v_new=sample.inputs["v_new"][..., :32])
    step = compiled(lambda k, **others: tileway.decode_attention(k=k, v=k[..., :32], **others))
    assert_like_eager(sample, lambda v, **others: step(**others))


@one_route
@backends
def test_a_graph_keeps_a_write_whose_result_is_unused_and_orders_reads_around_it(backend):
    def step(k, **others):
        before = k.clone()
        tileway.decode_attention(k=k, **others)
        return before, k.clone()

    sample = appending()
    before, written = sample.inputs["k"].clone(), by_hand(sample)
    assert_same(compiled(step, backend)(**sample.inputs, **sample.options), (before, written.inputs["k"]))
    assert_same_cache(sample, written)


@one_route
@pytest.mark.parametrize(("append", "mutated"), [(True, ["k", "v", "out", "lse"]), (False, ["out", "lse"])])
def test_opcheck(append, mutated):
    operator, args = operator_call(attention(24, [24, 17], tokens=3, q_lengths=[3, 2], append=append, stale=0))
    assert operator is (APPEND if append else READ)
    assert [each.name for each in operator._schema.arguments if each.alias_info] == mutated
    torch.library.opcheck(operator, args)


@one_route
@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("is_dispatched", [False, True])
def test_only_a_write_advances_the_versions_of_the_cache(is_dispatched, append):
    sample = attention(append=append)
    for _ in range(2):  # The second call is warm.
        before = {name: x._version for name, x in sample.inputs.items()}
        operator_call(sample) if is_dispatched else sample()
        assert [name for name, x in sample.inputs.items() if x._version > before[name]] == ["k", "v"] * append


@one_route
def test_inference_mode():
    with torch.inference_mode():
        assert_like_eager(appending(), tileway.decode_attention)


@one_route
def test_an_exported_program_writes_the_cache():
    class Step(torch.nn.Module):
        def forward(self, q, k, v, k_new, v_new, lengths, q_lengths):
            new = {"k_new": k_new, "v_new": v_new}
            return tileway.decode_attention(q, k, v, **new, lengths=lengths, q_lengths=q_lengths, return_lse=True)

    program = torch.export.export(Step(), (), appending().tensors)
    assert APPEND in [node.target for node in program.graph.nodes]
    assert_like_eager(appending([9, 24]), lambda return_lse, **tensors: program.module()(**tensors))


@only("reference")
@pytest.mark.parametrize("name", NEW)
def test_a_traced_graph_refuses_new_tokens_of_another_shape(name):
    sample = appending()
    graph = make_fx(lambda inputs: sample(**inputs))(sample.inputs)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        graph(sample.inputs | {name: noise(2, 2, 2, 64)})


@one_route
def test_the_released_operator_takes_a_released_call():
    sample = attention(24, [24, 17], window=9, scale=0.2, v_scale=2.0)
    expected = sample()
    results, lengths = tuple(map(torch.zeros_like, expected)), sample.options["lengths"]
    READ(*sample.inputs.values(), *results, lengths, None, None, None, None, None, 9, None, 0.2, 1.0, 2.0, "")
    assert_same(results, expected)
