"""Small calls that reach every Triton kernel, for compute-sanitizer: `-m sanitize -k triton` selects them.

Compiling takes most of their time, so a kernel is specialised once unless it has another schedule or another mask.
"""

import re
from pathlib import Path

import pytest
import torch

import tileway
from support import attention, decode, draft, qat, sparsity, vdn_branch, vdn_stages, vsa
from support.files import files
from support.routes import only
from support.sample import Sample
from support.sanitizer import exact, follows, judged_on_cpu, near
from support.tensors import noise
from tileway.integrations.fastvideo.kernel.triton_kernels import attn_qat_train
from tileway.measure.accuracy import against_truth, assert_accurate
from tileway.measure.families.qat.smoke import LIMITS
from tileway.measure.families.vdn_branch.shapes import CONVS

ENTRY_POINT = re.compile(r"^@triton\.jit\(.*?^def (\w+)", re.MULTILINE | re.DOTALL)


def accurate(sample):
    # The call that finds `vsa`'s tiles tracks gradients too, since a forward that saves nothing is another kernel.
    judged_on_cpu(sample.tracked() if sample.is_differentiable else sample).assert_accurate()


def like_the_reference(sample):
    results = sample.results()
    with tileway.use_route("reference"):
        expected = sample.moved("cpu").results()
    assert_accurate(against_truth(name, results[name], x, LIMITS[name]) for name, x in expected.items())


def with_fastvideos_default_flags():
    inputs = {name: noise(1, 1, tokens, 128) for name, tokens in {"q": 40, "k": 70, "v": 70}.items()}
    return Sample(lambda q, k, v: attn_qat_train.attention(q, k, v, False, 128**-0.5), None, inputs, {})


# Each is a call and its judge.
CALLS = {
    "vsa": (lambda: vsa.layer((5, 7, 9), batch=1, dim=128, prefix=(70, 3), topk=5), accurate),
    "block_mean": (lambda: vsa.mean([64, 0, 1, 63], dim=128), accurate),
    "key_mask": (lambda: attention.masked(dim=128), accurate),
    "sparsity": (attention.sparse_with_everything, lambda sample: sparsity.assert_right(sample, device="cpu")),
    "qat": (lambda: qat.attention(200, 333, heads=1), qat.assert_within_limits),
    "fastvideo_qat": (with_fastvideos_default_flags, like_the_reference),
    "decode": (lambda: decode.attention(700, [700, 0, 260], tokens=3, heads=(7, 1), dim=128, page=16), near),
    "merge": (lambda: decode.merging(5, heads=3, dim=128, sinks=decode.logits(3)), near),
    "draft": (lambda: draft.attention([-1, 62, 127, 900_000], heads=9, holes=0.2), follows),
    "markov": (draft.markov, exact),
    "conv": (lambda: vdn_stages.conv(45, 7, 3), vdn_stages.assert_rounded_once),
    "silu": (lambda: vdn_stages.silu(19, 7, 3), vdn_stages.assert_rounded_once),
    "prep": (lambda: vdn_stages.prep(19, 7, 3), vdn_stages.assert_rounded_once),
    "epilogue": (lambda: vdn_stages.epilogue(19, 7, 3), vdn_stages.assert_rounded_once),
    "gather": (vdn_stages.gather, accurate),
    "linear_branch": (
        lambda: vdn_branch.flat((5, 3, 5), without=CONVS[2:], radius=0),
        lambda sample: vdn_branch.assert_within_limits(judged_on_cpu(sample)),
    ),
}
# The schedules of decoding that differ from Hopper's. SM86 also converts fp8 without the hardware's help.
IN_99_KIB = {
    "wide": lambda: decode.attention(300, [299, 17], heads=(2, 1), dim=512),
    "wide_transposed": lambda: decode.attention(300, [300, 33], heads=(2, 1), dim=512, transposed=True),
    "tall_transposed_fp8": lambda: decode.attention(
        300, [300, 33], tokens=5, heads=(8, 1), dim=128, cache=decode.FP8, transposed=True
    ),
}


@pytest.mark.gpu
@pytest.mark.sanitize
@only("triton")
@pytest.mark.parametrize("name", CALLS)
def test_a_call(name, route):
    make, judge = CALLS[name]
    judge(make())


@pytest.mark.gpu
@pytest.mark.sanitize
@only("triton_long")
def test_the_long_forward(route):
    qat.assert_within_limits(qat.attention(200, 333, heads=1), backward=False)


@pytest.mark.gpu
@pytest.mark.sanitize
@only("triton")
@pytest.mark.parametrize("name", IN_99_KIB)
def test_decoding_as_on_a_chip_with_99_kib(name, route, monkeypatch):
    monkeypatch.setattr("tileway.ops.decode.triton._chip", lambda _: ((8, 6), 8))  # Few processors make units tall.
    near(IN_99_KIB[name]())


@only("triton")
def test_the_calls_reach_every_kernel(route, monkeypatch):
    """No kernel is compiled or run here."""
    from tileway import kernels_triton
    from tileway.kernels_triton.tiles.topk import topk

    launched = set()
    monkeypatch.setattr(type(topk), "__getitem__", lambda kernel, _: lambda *_, **__: launched.add(kernel.__name__))
    for make, _ in CALLS.values():
        make().results(torch.zeros_like)
    sources = files(Path(kernels_triton.__file__).parent, "**/*.py")
    assert launched == {name for source in sources for name in ENTRY_POINT.findall(source.read_text())}
