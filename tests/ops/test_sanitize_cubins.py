"""One small call for each entry of every cubin, for compute-sanitizer. Each family's own file adds the branches."""

from functools import partial
from itertools import product

import pytest
import torch

import tileway
from support import attention, decode, draft, qat, sparsity, vdn_stages, vsa
from support.fake_driver import fake_gpu
from support.routes import DEVICE, IS_HOPPER, on, only, schedule_as_large
from support.sample import Sample
from support.sanitizer import exact, follows, judged_on_cpu, near
from support.tensors import assert_same, indices
from tileway.measure.families.draft import oracle
from tileway.ops.block_sparse import choice_kernels, masks
from tileway.ops.block_sparse.portable import schedule
from tileway.runtime import manifest

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
HALVES = ("bf16", "fp16")
ROW_LENGTHS = (37, 700, 1440, 3000, 3100)  # one for each size of the top-k kernel


def accurate(sample):
    judged_on_cpu(sample).assert_accurate()


def equal(sample):
    assert_same(sample().cpu(), sample.moved("cpu").truth())


def quantized(sample):
    assert_same(sample().cpu(), sample.plain(sample.inputs["x"].cpu()))


def trains_and_infers(sample):
    for backward in (False, True):
        qat.assert_within_limits(sample, backward=backward)


def follows_in_fp16(sample):
    truth = oracle.draft_attention(**sample.moved("cpu").tensors)
    torch.testing.assert_close(sample().cpu(), truth, rtol=2**-10, atol=truth.abs().max().item() / 2**11)


def best_tiles(keys):
    """The choice of tiles alone, since a video with so many is too large. The scores are distinct and exact."""

    def chosen(q, k):
        bits = q.new_zeros(1, 1, 2, masks.words(keys), dtype=torch.int32)
        choice_kernels.prepare(q, k, bits, 0, keys // 3, 1.0)(q.data_ptr(), k.data_ptr(), bits.data_ptr())
        return masks.unpack(bits.cpu(), keys)

    def plain(q, k):
        return torch.einsum("bqhd,bkhd->bhqk", q, k).argsort(descending=True).argsort() < keys // 3

    q, k = (torch.zeros(1, tiles, 1, 64, dtype=torch.bfloat16, device=DEVICE) for tiles in (2, keys))
    ranks = torch.randperm(keys).to(DEVICE)
    q[0, :, 0, :2], k[0, :, 0, :2] = indices([[64, 1], [-64, -1]]), torch.stack([ranks // 64, ranks % 64], 1)
    return Sample(chosen, plain, {"q": q, "k": k}, {}, False)


def stage(name, dtype, other):
    """`other` is the dtype of the one argument that may have its own."""
    sample, own = vdn_stages.ON_TOKENS[name](3, 5, dtype=dtype), "beta" if name == "frame_stats_prep" else "weight"
    return sample.given(**{own: sample.tensors[own].to(other)}) if own in sample.tensors else sample


def drafting(tokens, heads, dtype):
    return draft.attention([-1, 62, 127, 300, 900_000], tokens=tokens, heads=heads, dtype=dtype)


def markov(batch, dtype):
    return draft.markov(batch).mapped(lambda x: x.to(dtype))


def calls_in(half):
    dtype = TYPES[half]
    for dim in (64, 128):
        shape = {"batch": 1, "dim": dim, "dtype": dtype}
        yield ("vsa", half, dim), partial(vsa.layer, (5, 7, 9), heads=1, prefix=17, **shape), accurate
        for precision in ("full", "int8"):
            make = partial(attention.sparse, 200, heads=(2, 1), precision=precision, **shape)
            yield ("attention", precision, half, dim), make, partial(sparsity.assert_right, device="cpu")
    for dim, cache, axis in product((64, 72, 128), (half, "fp8"), ("rows", "columns")):
        kind = {"dim": dim, "dtype": dtype, "cache": TYPES.get(cache, decode.FP8), "transposed": axis == "columns"}
        yield ("decode_attention", half, cache, dim, axis), partial(decode.attention, 300, [299, 17], **kind), near
    for name, other in product(vdn_stages.ON_TOKENS, TYPES):
        if name != "silu_l2norm" or other == half:
            yield (name, half, other), partial(stage, name, dtype, TYPES[other]), vdn_stages.assert_rounded_once
    for rows in ((5, 9), (8, 64)):
        judge = follows if half == "bf16" else follows_in_fp16
        yield ("draft_attention", half, *rows), partial(drafting, *rows, dtype), judge
    for batch in (3, 70):
        yield ("markov_logits", half, batch), partial(markov, batch, dtype), exact
    yield ("merge_attention", half), partial(decode.merging, dtype=dtype), near
    yield ("block_mean", half), partial(vsa.mean, [64, 0, 63], dtype=dtype), accurate
    yield ("nvfp4_fake_quantize", half), partial(qat.quantization, 5, 37, dtype=dtype), quantized


def each_call():
    """Yields a name that starts with an operation's, what makes the call, and its judge."""
    for half in HALVES:
        yield from calls_in(half)
    for length in ROW_LENGTHS:
        yield ("topk_mask", "bits", length), partial(best_tiles, length), equal
        for name, dtype in TYPES.items():
            yield ("topk_mask", name, length), partial(vsa.topk, length, length // 3, batch=1, dtype=dtype), equal
    yield ("block_sparse_attention",), partial(vsa.attention, batch=1), accurate
    yield ("qat_attention",), partial(qat.attention, 200, 333, heads=1), trains_and_infers


CALLS = {"-".join(map(str, name)): (make, judge) for name, make, judge in each_call()}
ON_SMALL_CHIPS = [f"{name}-{half}-128" for name in ("vsa", "attention-full") for half in HALVES]
ON_HOPPERS_FORWARD = [name for name in CALLS if name.startswith(("vsa", "attention-full", "block_sparse"))]
ON_THE_ENGINE = [name for name in CALLS if name.startswith(("vsa", "attention"))]


@pytest.mark.gpu
@pytest.mark.sanitize
@only("cubin")
@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.operation(x.split("-")[0])) for x in CALLS])
def test_a_call(name, route):
    make, judge = CALLS[name]
    judge(make())


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.operation("attention")
@pytest.mark.parametrize("route", [on("cubin_portable" if IS_HOPPER else "cubin")], indirect=True)
@pytest.mark.parametrize("name", ON_SMALL_CHIPS)
def test_a_call_as_on_a_chip_with_little_shared_memory(name, route, monkeypatch):
    monkeypatch.setattr(schedule, "SMALL_CHIPS", {torch.cuda.get_device_capability()})
    test_a_call(name, route)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.operation("attention")
@pytest.mark.parametrize("route", [on("cubin")], indirect=True)
@pytest.mark.parametrize("name", ON_HOPPERS_FORWARD)
def test_a_call_as_in_a_large_launch(name, route, monkeypatch):
    schedule_as_large(monkeypatch)
    test_a_call(name, route)


def test_the_calls_reach_every_kernel_on_an_h100(monkeypatch):
    """No kernel runs here."""
    launched = set()
    runs = ((9, 0), "cubin", CALLS), ((9, 0), "cubin_portable", ON_THE_ENGINE), ((8, 6), "cubin", ON_SMALL_CHIPS)
    for capability, route, names in (*runs, ((9, 0), "cubin", ON_HOPPERS_FORWARD)):
        if names is ON_HOPPERS_FORWARD:
            schedule_as_large(monkeypatch)
        samples = [CALLS[name][0]().moved("cpu") for name in names]
        with fake_gpu(capability) as driver, tileway.use_route(route):
            for sample in samples:
                sample()
                sample.results(torch.zeros_like)
        launched |= {launch.kernel for launch in driver.launches}
    cubins = {entry.name for entry in manifest.entries()}
    assert launched == {kernel for cubin in cubins for kernel in manifest.kernels(cubin)}
