"""`triton_long` with the 64x128 backward gives the very bits of the masked route with 64x64 tiles."""

import pytest
import torch

import tileway
from support import interpreter
from support.routes import DEVICE, HAS_GPU
from tileway.kernels_triton.qat import qat_schedules as schedules
from tileway.ops.qat import switches
from tileway.ops.qat import triton as route

RESULTS = "out", "high_precision", "lse", "row_max", "dq", "dk", "dv"
# Batch, heads, queries, keys.
SHORT = (1, 1, 70, 256), (1, 1, 40, 273)
LONG = (
    *((1, 1, length, length) for length in (2112, 16_384, 16_400, 16_401, 16_511, 31_200, 31_232)),
    (1, 1, 2112, 2080),
    (1, 1, 16_384, 16_400),
    (2, 3, 16_401, 16_401),
)


@pytest.fixture(params=["this_chip", "sm100"])
def results(request, monkeypatch):
    """A function that runs one side of the comparison, under this chip's launch configurations or SM100's."""
    if request.param == "sm100":
        if route.major_of(DEVICE) not in schedules.ROOMY:
            pytest.skip("this chip has too little shared memory")
        monkeypatch.setattr(route, "major_of", lambda _: 10)
    if not HAS_GPU:
        interpreter.chain_dots(monkeypatch)
    monkeypatch.setattr(switches, "is_long", lambda *_: True)  # or short and unequal lengths would keep 64x64
    launch, launched = route.launch, {}

    def recorded(kernel, *args, **options):
        launched[kernel.__name__] = options
        launch(kernel, *args, **options)

    monkeypatch.setattr(route, "launch", recorded)

    def run(qkv, d_out, dv, is_long):
        monkeypatch.setenv("TILEWAY_QAT_WIDE_BACKWARD", str(int(is_long)))
        with tileway.use_route(qat_attention="triton_long" if is_long else "triton"):
            out = tileway.qat_attention(*qkv, dv=dv)
        found = out, *out.grad_fn.saved_tensors[-3:], *torch.autograd.grad(out, qkv, d_out)
        assert launched["qat_forward"]["LONG"] == is_long
        assert launched["qat_dq"]["KEYS"] == launched["qat_dkdv"]["KEYS"] == (128 if is_long else 64)
        assert all(x.isfinite().all() and x.any() for x in found)
        return [x.detach().view(torch.int16 if x.element_size() == 2 else torch.int32) for x in found]

    return run


def differences(results, shapes, dv="row_max", gain=1):
    """How many values differ, for each shape and result that has any."""
    torch.manual_seed(0)
    counts = {}
    for shape in shapes:
        batch, heads, queries, keys = shape
        q, k, v, d_out = (
            torch.randn(batch, length, heads, 128, device=DEVICE, dtype=torch.bfloat16)
            for length in (queries, keys, keys, queries)
        )
        qkv = [x.requires_grad_() for x in (gain * q, k, v)]
        for name, masked, long in zip(RESULTS, *(results(qkv, d_out, dv, side) for side in (False, True)), strict=True):
            counts[shape, name] = (masked != long).sum().item()
    return {place: count for place, count in counts.items() if count}


def test_short_sequences(results):
    assert differences(results, SHORT) == {}


@pytest.mark.gpu
def test_long_sequences(results):
    assert differences(results, LONG) == {}
    assert differences(results, LONG, "normalized", gain=4) == {}  # peaked, so that this dv is not all zeros
