"""Which route takes which call. Planning needs no GPU."""

import pytest
import torch

import tileway
from support.routes import ROUTES
from support.tensors import LAYOUTS

pytestmark = pytest.mark.skipif("triton" not in ROUTES, reason="needs Triton")

LONG, WIDE = "TILEWAY_QAT_LONG", "TILEWAY_QAT_WIDE_BACKWARD"
THEIR_WIDE, THEIR_BOTH = "FASTVIDEO_ATTN_QAT_SM100_WIDE_BWD", "FASTVIDEO_ATTN_QAT_SM100_OPTIMIZED"


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(arch, queries=31_200, keys=None, dim=128, dtype=torch.bfloat16, **options):
    q, k = (meta(1, tokens, 6, dim, dtype=dtype) for tokens in (queries, keys or queries))
    return tileway.explain(tileway.qat_attention, q, k, k, arch=arch, **options)


def choice(decision):
    """The route and the backward's tile."""
    tiles = [tile for tile in ("64x128", "64x64") if tile in "".join(decision.notes)]
    return " ".join([decision.route, *tiles])


@pytest.mark.parametrize(
    ("call", "on_sm90", "elsewhere"),
    [
        ({}, "cubin", "triton_long 64x128"),
        ({"dv": "normalized", "return_lse": True}, "cubin", "triton_long 64x128"),
        ({"queries": 16_384}, "cubin", "triton_long 64x128"),
        ({"queries": 16_401}, "cubin", "triton_long 64x128"),
        ({"queries": 2**27}, "cubin", "triton_long 64x128"),
        ({"queries": 16_383}, "cubin", "triton 64x64"),
        ({"queries": 16_384, "keys": 16_400}, "cubin", "triton 64x64"),
        ({"kv_tile": 32}, "triton 64x128", "triton 64x128"),
        ({"kv_tile": 64}, "triton 64x128", "triton 64x128"),
        ({"causal": True}, "triton 64x64", "triton 64x64"),
        ({"dtype": torch.float16}, "triton 64x64", "triton 64x64"),
        ({"dim": 16}, "triton 64x64", "triton 64x64"),
        ({"dim": 256}, "triton 64x64", "triton 64x64"),
        ({"dim": 96}, "reference", "reference"),
        ({"dtype": torch.float32}, "reference", "reference"),
        ({"queries": 1, "keys": 2**27 + 1}, "reference", "reference"),
    ],
    ids=str,
)
def test_the_default(call, on_sm90, elsewhere):
    assert choice(planned("sm90", **call)) == on_sm90
    assert {choice(planned(arch, **call)) for arch in ("sm80", "sm100", "sm120")} == {elsewhere}
    assert choice(planned("cpu", **call)) == "reference"


def test_a_route_gives_all_its_reasons():
    refused = planned("sm90", 100, dim=64, dtype=torch.float16, causal=True, kv_tile=32).refused
    for route in ("cubin", "triton_long"):
        for reason in ("float16", "head size is 64", "kv_tile is 32", "causal"):
            assert reason in "".join(refused[route])
    assert "100 and 100, needs equal lengths of at least 16384" in refused["triton_long"][-1]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (LONG, "triton 64x128"),
        (WIDE, "triton_long 64x64"),
        (THEIR_WIDE, "triton_long 64x64"),
        (THEIR_BOTH, "triton 64x64"),
    ],
)
def test_a_switch(variable, expected, monkeypatch):
    monkeypatch.setenv(variable, "0")
    decision = planned("sm100")
    assert choice(decision) == expected
    assert decision.route == "triton_long" or variable in decision.refused["triton_long"][0]
    assert planned("sm90").route == "cubin"
    monkeypatch.setenv(variable, "on")
    assert choice(planned("sm100")) == "triton_long 64x128"
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(tileway.RouteError, match=f"{variable} is 'maybe'"):
        planned("sm100")


def test_forced_the_long_route_takes_any_length_unless_causal_or_switched_off(monkeypatch):
    with tileway.use_route(qat_attention="triton_long"):
        assert choice(planned("sm90", 2112, 2080)) == "triton_long 64x64"
        assert choice(planned("sm90")) == "triton_long 64x128"
        with pytest.raises(tileway.RouteError, match="causal"):
            planned("sm90", causal=True)
        monkeypatch.setenv(LONG, "0")
        with pytest.raises(tileway.RouteError, match=LONG):
            planned("sm90")


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm100", "sm120"])
def test_quantisation_has_a_cubin_on_every_chip(arch):
    with tileway.use_route("triton_long"):  # which it does not have
        assert tileway.explain(tileway.nvfp4_fake_quantize, meta(37), arch=arch).route == "cubin"
    assert tileway.explain(tileway.nvfp4_fake_quantize, meta(37, dtype=torch.float32), arch=arch).route == "reference"


@pytest.mark.parametrize("shape", [(2**31 - 15,), (2**32 + 16,), (2**31, 1), (2**31, 1, 1)], ids=str)
def test_an_axis_that_overflows_32_bits_is_refused(shape):
    decision = tileway.explain(tileway.nvfp4_fake_quantize, meta(*shape), arch="sm90")
    assert decision.refused == {route: ["an axis is longer than 2,147,483,632"] for route in ("cubin", "triton")}
    assert tileway.explain(tileway.nvfp4_fake_quantize, meta(4, 2**31 - 16), arch="sm90").route == "cubin"


def test_the_quantising_cubin_names_its_copies():
    def notes(x):
        return tileway.explain(tileway.nvfp4_fake_quantize, x, arch="sm90").notes

    assert notes(meta(32)) == notes(meta(2, 3, 4, 5, 32)) == notes(LAYOUTS["fused"](meta(2, 3, 4, 32))) == ()
    assert notes(meta(5, 37)) == ("x is copied: its last axis is not a multiple of 16",)
    assert notes(meta(32, 5).T) == ("x is copied: its last axis is strided",)
