"""Large calls with `sparsity` are right at both ends, repeatable, and take memory linear in tokens."""

import pytest
import torch

import tileway
from support.attention import behind, masked, sparse
from support.memory import peak_bytes
from support.routes import DEVICE, fast_routes, only
from support.sparsity import assert_right, fast_in_both_precisions
from support.tensors import assert_same, far_apart

pytestmark = pytest.mark.usefixtures("route")

ALL = slice(None)
MOST_MEMORY = 3.6  # times the output's, which it includes


def large(queries, keys=None, *, batch=1, heads=(1, 1), dim=128, **options):
    """`sparse`, with its noise drawn on the device: the CPU would take seconds."""
    shapes = {"q": (queries, heads[0]), "k": (keys or queries, heads[1]), "v": (keys or queries, heads[1])}
    inputs = {
        name: torch.randn(batch, *each, dim, dtype=torch.bfloat16, device=DEVICE) for name, each in shapes.items()
    }
    return sparse(1, **options).given(**inputs)


def judge_part(sample, out, blocks, batch=ALL, kv_heads=ALL, heads=ALL):
    """Holds some samples or heads of a finished call to the rules."""
    (q, k, v), key_mask = sample.inputs.values(), sample.options.get("key_mask")
    part = sample.given(q=q[batch, :, heads], k=k[batch, :, kv_heads], v=v[batch, :, kv_heads])
    part = part if key_mask is None else part.given(key_mask=key_mask[batch])
    out = out[batch, :, heads].contiguous()
    by_head = zip(blocks, (heads, kv_heads, heads), strict=True)
    blocks = tileway.Blocks(*(x[batch, each].contiguous() for x, each in by_head))
    assert_right(part.wrapped(lambda _: lambda return_blocks=False, **_: (out, blocks) if return_blocks else out))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_in_both_precisions
def test_66_000_samples(precision):
    sample = large(3, 66, batch=66_000, dim=64, sparsity=0.5, precision=precision)
    sample = behind(torch.rand(66_000, 66, device=DEVICE) < 0.99, sample)
    out, blocks = sample(return_blocks=True)
    assert out.isfinite().all()
    for batch in (slice(64), slice(-500, None)):
        judge_part(sample, out, blocks, batch=batch)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_in_both_precisions
def test_66_000_heads(precision):
    sample = large(3, 66, heads=(66_000, 33_000), dim=64, sparsity=0.5, precision=precision)
    out, blocks = sample(return_blocks=True)
    assert out.isfinite().all()
    judge_part(sample, out, blocks, heads=slice(64), kv_heads=slice(32))
    judge_part(sample, out, blocks, heads=slice(-500, None), kv_heads=slice(-250, None))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "seq", "heads"])
def test_views_of_one_tensor_of_more_than_2_31_elements(axis):
    # With three samples and heads every stride fits 32 bits, and only its product with an index does not.
    sample = sparse(make=masked, batch=3, heads=(3, 3), suffix=9, return_blocks=True)
    far = far_apart(torch.stack([x.movedim(axis, 0) for x in sample.inputs.values()], dim=1), 0)
    views = {name: x.movedim(0, axis) for name, x in zip(sample.inputs, far.unbind(1), strict=True)}
    for precision in ("full", "int8"):
        assert_same(sample(**views, precision=precision), sample(precision=precision))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "keys"])
def test_a_mask_that_spans_more_than_2_31_elements(axis):
    sample = sparse(make=masked, batch=3, return_blocks=True)
    assert_same(sample(key_mask=far_apart(sample.options["key_mask"], axis)), sample())


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@only("cubin")
def test_a_result_of_more_than_2_31_elements_is_right_at_the_far_end():
    one = sparse(4096, 200, batch=1, heads=(4, 2), dim=128)
    batch = 2**31 // one.inputs["q"].numel() + 2
    many = one.mapped(lambda x: x.expand(batch, -1, -1, -1))
    judge_part(many, *many(return_blocks=True), batch=slice(-1, None))


@pytest.mark.gpu
@fast_in_both_precisions
def test_the_same_bits_every_time(precision):
    """Each token is there eight times, so that the grouping and the choice meet ties."""
    sample = large(2500, heads=(6, 2), sparsity=0.8, prefix=77, precision=precision, return_blocks=True)
    sample = behind(torch.rand(1, 20_000, device=DEVICE) < 0.9, sample.mapped(lambda x: x.repeat(1, 8, 1, 1)))
    assert_same([sample() for _ in range(4)], [sample()] * 4)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_in_both_precisions
def test_300_000_tokens(precision):
    """A row of the mask has more than 4,096 blocks."""
    assert_right(large(300_000, dim=64, sparsity=0.9, prefix=256, precision=precision))


@pytest.mark.gpu
@fast_in_both_precisions
@pytest.mark.parametrize(("tokens", "heads"), [(32_760, 12), (756_000, 1)])
def test_peak_memory(tokens, heads, precision):
    """At 756,000 tokens, all block scores in fp32 would take 2.9 times the output's memory."""
    sample = large(tokens, heads=(heads, heads), sparsity=0.95, precision=precision)
    sample()
    assert peak_bytes(sample) <= MOST_MEMORY * sample.inputs["q"].nbytes


@only("reference")
def test_the_memory_of_the_reference_is_linear_in_tokens(monkeypatch):
    """With one block taken, block scores and summaries are all that could grow faster."""
    monkeypatch.setattr("tileway.ops.attention.reference.CHUNK", 1 << 16)
    short, long = (large(tokens, dim=8, sparsity=0.9999) for tokens in (4096, 16_384))
    short()  # The first matmul on a GPU allocates its workspace.
    assert peak_bytes(long) <= 4.2 * peak_bytes(short)
