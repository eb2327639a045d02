"""Which route takes which call, and what the benchmarks compare. Planning needs no GPU."""

import pytest
import torch

import tileway
from support.benchmarks import on_an_h100
from support.routes import CHIPS, ROUTES
from support.tensors import COPIED, LAYOUTS, laid_out, spaced
from support.vdn_stages import ON_TOKENS, SAMPLES, conv, epilogue, gather, prep
from tileway import vdn

pytestmark = pytest.mark.skipif("triton" not in ROUTES, reason="needs Triton")

every_stage = pytest.mark.parametrize("make", [*ON_TOKENS.values(), gather], ids=SAMPLES)


def copied(sample):
    notes = tileway.explain(sample.function, **sample.inputs, **sample.options, arch="sm90").notes
    return [note.partition(" is copied")[0] for note in notes]


@pytest.mark.parametrize("make", ON_TOKENS.values(), ids=ON_TOKENS)
def test_every_chip_has_a_cubin_and_wide_types_take_the_reference(make):
    sample = make()
    assert {sample.planned(arch).route for arch in CHIPS} == {"cubin"}
    assert sample.planned("cpu").route == sample.mapped(torch.Tensor.float).planned("sm90").route == "reference"


def test_the_gather_takes_triton_on_every_chip():
    assert {gather().planned(arch).route for arch in CHIPS} == {"triton"}
    assert "out_dtype is float64" in gather().given(out_dtype=torch.float64).planned("sm90").refused["triton"][0]


@every_stage
@pytest.mark.parametrize("dim", [8, 48, 512])
def test_another_head_size_is_refused_with_the_reason(make, dim):
    decision = make(frames=1, heads=1, dim=dim).planned("sm90")
    assert decision.route == "reference"
    assert decision.refused["triton"] == [f"head size is {dim}, needs a power of two from 16 to 256"]


@pytest.mark.parametrize(("make", "name"), [(conv, "weight"), (prep, "beta"), (epilogue, "weight"), (gather, "alpha")])
def test_one_float64_argument_takes_the_reference(make, name):
    sample = make()
    decision = sample.given(**{name: sample.tensors[name].double()}).planned("sm90")
    assert (decision.route, decision.refused["triton"]) == (
        "reference",
        [f"{name} is float64, needs float32 or narrower"],
    )


def test_too_many_rows_are_refused():
    tokens = torch.empty(2**30, 2, 16, dtype=torch.bfloat16, device="meta")
    assert tileway.explain(vdn.silu_l2norm, tokens[1:], True, arch="sm90").route == "cubin"
    assert "tokens times heads" in tileway.explain(vdn.silu_l2norm, tokens, True, arch="sm90").refused["cubin"][0]


@every_stage
@pytest.mark.parametrize("layout", LAYOUTS)
def test_explain_names_the_copies(make, layout):
    sample = make().moved("meta").mapped(lambda x: laid_out(x, layout))
    rows = [name for name in sample.inputs if name not in ("alpha", "beta")]
    assert copied(sample) == (rows if layout in COPIED else [])


@pytest.mark.parametrize("make", [conv, epilogue])
def test_the_cubins_copy_a_strided_weight(make):
    sample = make()
    assert copied(sample.given(weight=spaced(sample.options["weight"]))) == ["weight"]


@pytest.mark.parametrize(("stage", "tensors"), list(zip(ON_TOKENS, (2, 2, 8, 3), strict=True)))
def test_the_benchmarks_copy_moves_as_many_bytes_as_the_stage(stage, tensors):
    for benchmark in on_an_h100(stage):
        (peer,) = benchmark.peers
        moved = sum(x.nbytes for x in peer.arrange(x=torch.empty(0, device="meta")).values())
        assert moved == pytest.approx(tensors * 102 * 1008 * 14 * 128 * 2, rel=2e-3)
        assert [(target.value, target.peers) for target in benchmark.targets] == [
            (0.9, (peer.name,)),
            (0.97, (peer.name,)),
        ]
