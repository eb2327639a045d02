"""Which route takes which call. Planning needs no GPU."""

import pytest
import torch

import tileway
from support.decode import FP8, amid_nan, attention, merging
from support.routes import CHIPS, ROUTES
from support.tensors import COPIED, LAYOUTS

pytestmark = pytest.mark.skipif("triton" not in ROUTES, reason="needs Triton")


@pytest.mark.parametrize(
    ("call", "route"),
    [
        ({}, "cubin"),
        ({"dim": 512, "tokens": 16, "heads": (128, 1), "dtype": torch.float16}, "cubin"),
        ({"page": 3, "cache": FP8, "window": 5, "softcap": 2.0}, "cubin"),
        ({"dim": 8}, "cubin"),
        ({"dim": 96, "tokens": 17, "append": True, "q_lengths": [17, 3]}, "cubin"),
        ({"dim": 248, "tokens": 300}, "cubin"),
        ({"dim": 100}, "reference"),
        ({"dim": 264}, "reference"),
        ({"dtype": torch.float32}, "reference"),
    ],
    ids=str,
)
def test_the_default(call, route):
    sample = attention(**call)
    assert {sample.planned(arch).route for arch in CHIPS} == {route}
    assert sample.planned("cpu").route == "reference"


def test_mla_takes_triton():
    sample = attention(dim=576, heads=(16, 1))
    decision = sample.given(v=sample.inputs["k"][..., :512]).planned("sm90")
    assert decision.route == "triton"
    assert "576" in "".join(decision.refused["cubin"])


def test_merging_has_a_cubin_on_every_chip():
    assert {merging().planned(arch).route for arch in CHIPS} == {"cubin"}
    assert merging(dim=20).planned("sm90").route == merging(dtype=torch.float32).planned("sm90").route == "triton"


@pytest.mark.parametrize(
    ("call", "is_copied"),
    [({"keys": 72}, False), ({"keys": 70}, True), ({"page": 16, "cache": FP8}, False), ({"page": 3}, True)],
    ids=str,
)
def test_a_transposed_v_is_read_in_place_if_four_keys_are_aligned(call, is_copied):
    decision = attention(transposed=True, **call).planned("sm90")
    assert (decision.route, any("v is copied" in note for note in decision.notes)) == ("cubin", is_copied)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["q", "k", "v", "k_new", "v_new"])
def test_the_cubin_names_its_copies(name, layout):
    inputs = attention(tokens=2, append=name in ("k_new", "v_new")).moved("meta").inputs
    notes = tileway.explain(
        tileway.decode_attention, **inputs | {name: LAYOUTS[layout](inputs[name])}, arch="sm90"
    ).notes
    assert [note.partition(":")[0] for note in notes if "copied" in note] == [f"{name} is copied"] * (layout in COPIED)


@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
@pytest.mark.parametrize("cache", [None, FP8], ids=str)
@pytest.mark.parametrize("dim", [8, 72, 248])
def test_any_head_size_is_used_in_place(dim, cache, transposed):
    inputs = attention(8, dim=dim, cache=cache, transposed=transposed, append=True).moved("meta").inputs
    for each in (inputs, {name: amid_nan(x) for name, x in inputs.items()}):
        decision = tileway.explain(tileway.decode_attention, **each, arch="sm90")
        assert (decision.route, list(decision.notes)) == ("cubin", [])


@pytest.mark.parametrize(("gap", "is_copied"), [(8, False), (4, True)])
def test_merging_names_its_copy_of_misaligned_parts(gap, is_copied):
    sample = merging().moved("meta")
    outs = sample.inputs["outs"]
    apart = outs.new_empty_strided(outs.shape, (outs.stride(0) + gap, *outs.stride()[1:]))
    notes = sample.given(outs=apart).planned("sm90").notes
    assert [note.partition(":")[0] for note in notes] == ["outs is copied"] * is_copied
