"""Every operation is a well-formed torch operator, and compiles as one graph."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tileway
from support.operations import attentions, in_each_precision, trained_attentions, with_out
from support.routes import only
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("route", "deterministic", "compiler")


class Calls(TorchDispatchMode):
    """Records the calls of tileway's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tileway":
            self.seen.append((operator, args))
        return operator(*args, **kwargs or {})


def compiled(sample, backend="aot_eager", **options):
    return sample.wrapped(lambda function: torch.compile(function, fullgraph=True, backend=backend, **options))


@pytest.mark.heavy
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@in_each_precision
def test_one_graph_gives_the_same_bits(sample, dynamic):
    assert_same(compiled(sample, dynamic=dynamic).results(), sample.results())


@only("reference")
@attentions
def test_a_dynamic_graph_serves_another_batch(draw):
    graphs, samples = [], [draw(batch=batch) for batch in (11, 13)]
    function = torch.compile(
        samples[0].function, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(0) or graph
    )
    for sample in samples:
        assert_same(sample.wrapped(lambda _: function)(), sample())
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.slow
@only("cubin")
@attentions
def test_inductor_gives_the_same_bits(sample):
    assert_same(compiled(sample, "inductor", options={"compile_threads": 1}).results(), sample.results())


@pytest.mark.heavy
@in_each_precision
def test_opcheck(sample):
    with Calls() as calls:
        sample.results()
    forward, *backward = calls.seen
    torch.library.opcheck(*forward)
    for operator, args in backward:
        torch.library.opcheck(operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@pytest.mark.heavy
@with_out
def test_out_is_written_by_an_operator_that_returns_nothing(sample):
    expected = sample.results()["out"]
    sample = sample.given(out=torch.zeros_like(expected))
    compiled(sample)()
    assert_same(sample.options["out"], expected)
    with Calls() as calls:
        sample()
    ((operator, args),) = calls.seen
    assert (operator._schema.is_mutable, operator._schema.returns) == (True, [])
    torch.library.opcheck(operator, args)


@in_each_precision
def test_meta_tensors_give_the_shapes_of_a_real_call(draw):
    sample = draw(batch=1, heads=1)
    on_meta = sample.moved("meta").results()
    shapes = [
        {name: (x.shape, x.dtype, x.stride()[-1]) for name, x in each.items()} for each in (on_meta, sample.results())
    ]
    assert shapes[0] == shapes[1]


@only("reference")
def test_a_compiled_function_follows_use_route(sample):
    wide = compiled(sample.mapped(torch.Tensor.double))
    wide()
    with tileway.use_route("triton"), pytest.raises(tileway.RouteError, match="float64"):
        wide()


@attentions
@only("reference")
def test_a_traced_graph_refuses_shapes_that_the_kernels_would_trust(sample):
    graph = make_fx(lambda inputs: sample(**inputs))(sample.inputs)
    q = sample.inputs["q"]
    with pytest.raises(ValueError, match="must"):
        graph(sample.inputs | {"q": torch.cat([q, q])})


@trained_attentions
@only("reference")
def test_a_traced_graph_checks_its_tensors_as_they_are_under_autocast(sample):
    """The kernels get them uncast, so a check of cast copies would let the wrong type through."""
    graph, k = make_fx(lambda inputs: sample(**inputs))(sample.inputs), sample.inputs["k"]
    with torch.autocast(k.device.type, k.dtype), pytest.raises(TypeError, match="k must be"):
        graph(sample.inputs | {"k": k.float()})
