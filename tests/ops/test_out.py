"""`out=`, and calls that repeat: a prepared launch serves only the calls that it was prepared for."""

import gc
import math
import weakref

import pytest
import torch

from support.launches import launches
from support.memory import allocated_bytes
from support.operations import in_one_launch, inference_only, with_out
from support.routes import fast_routes, only, uncompiled_routes
from support.tensors import assert_same, laid_out, spaced

pytestmark = pytest.mark.usefixtures("route")


def without_lse(sample):
    return sample.given(return_lse=False) if "return_lse" in sample.options else sample


@with_out
def test_out_is_written_and_returned_with_a_new_version(sample):
    sample = without_lse(sample)
    expected = sample()
    out = torch.empty_like(expected)
    for _ in range(2):
        version = out.fill_(math.nan)._version
        assert sample(out=out) is out
        assert out._version > version
        assert_same(out, expected)


@with_out
def test_out_in_inference_mode(sample):
    sample = without_lse(sample)
    with torch.inference_mode():
        expected = sample()
        assert_same(sample(out=torch.zeros_like(expected)), expected)


@with_out
@uncompiled_routes
@pytest.mark.parametrize(
    "layout", ["fused", "seq_first", "cropped", "strided_dim", "misaligned_base", "misaligned_stride"]
)
def test_a_strided_out_is_written_and_nothing_beside_it(sample, layout):
    sample = without_lse(sample)
    expected = sample(out=torch.zeros_like(sample()))
    out = laid_out(torch.zeros_like(expected), layout)
    assert_same(sample(out=out), expected)
    whole = out.new_empty(0).set_(out.untyped_storage())
    assert whole.isfinite().sum() == out.numel()


@with_out
@only("reference")
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda out: out[:1], ValueError),
        (lambda out: out.double(), TypeError),
        (lambda out: out.to("meta"), ValueError),
        (lambda out: out[:1].expand_as(out), ValueError),
        (lambda out: [out], TypeError),
    ],
    ids=["shape", "dtype", "device", "expanded", "list"],
)
def test_a_bad_out_is_refused(sample, spoil, error):
    sample = without_lse(sample)
    out = sample(out=sample())
    with pytest.raises(error, match="out"):
        sample(out=spoil(out))


@pytest.mark.gpu
@with_out
@fast_routes
def test_with_out_nothing_is_allocated(sample):
    sample = without_lse(sample)
    out = sample()
    assert allocated_bytes(lambda: sample(out=out)) == 0


@pytest.mark.gpu
@in_one_launch
@fast_routes
def test_one_launch(sample):
    assert len(launches(sample)) == 1


@pytest.mark.gpu
@in_one_launch
@only("cubin")
def test_one_launch_with_64_bit_and_strided_indices(sample):
    wide = {name: spaced(x.long()) for name, x in sample.tensors.items() if x.dim() == 1 and x.dtype == torch.int32}
    assert len(launches(sample.given(**wide))) == 1


@pytest.mark.heavy
@inference_only
@uncompiled_routes
def test_one_tensor_with_other_strides_or_another_index_type_is_prepared_anew(sample):
    expected = sample()
    for name, x in sample.tensors.items():
        if x.is_floating_point() and x.dim() > 1:
            others = [laid_out(x, layout) for layout in ("fused", "misaligned_base", "misaligned_stride")]
        else:
            others = [] if x.is_floating_point() or x.dtype == torch.bool else [x.long()]
        for other in (*others, spaced(x), x.clone()):
            torch.testing.assert_close(sample(**{name: other}), expected, msg=lambda text, name=name: f"{name}: {text}")


@inference_only
def test_a_prepared_call_keeps_no_tensor_alive(draw):
    sample = draw(batch=5)
    references = [weakref.ref(x) for x in sample.tensors.values()]
    sample()
    del sample
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
