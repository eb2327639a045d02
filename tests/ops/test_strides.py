"""Inputs may have any strides and are never written. Results are contiguous."""

from functools import partial

import pytest
import torch

import tileway
from support import decode
from support.operations import INT8, TRAINED_BUT_THE_BRANCH, among, differentiable, form, in_each_precision
from support.routes import add_in_one_order, fast_routes
from support.tensors import COPIED, LAYOUTS, assert_same, far_apart, laid_out
from tileway.measure.accuracy import relative_error

pytestmark = pytest.mark.usefixtures("route", "deterministic")


def assert_agree(results, expected):
    """Other strides may order a sum differently, and so turn the last bit of some values."""
    assert {name: x.is_contiguous() for name, x in results.items()} == dict.fromkeys(expected, True)
    for name, x in expected.items():
        assert relative_error(results[name], x) <= torch.finfo(torch.bfloat16).eps / 4, name


def activations(sample):
    first = next(iter(sample.inputs.values()))
    return {name: x for name, x in sample.inputs.items() if x.shape == first.shape}


def dense(sample):
    return sample.mapped(lambda x: x.clone(memory_format=torch.contiguous_format))


@pytest.mark.heavy
@pytest.mark.parametrize("layout", LAYOUTS)
@in_each_precision
def test_inputs_and_upstream_gradients_of_any_strides(sample, layout):
    lay = partial(laid_out, layout=layout)
    strided = sample.mapped(lay)
    expected = dense(strided).results(lambda out: lay(out.cos()).contiguous())
    assert_agree(strided.results(lambda out: lay(out.cos())), expected)


@in_each_precision
def test_each_input_has_strides_of_its_own_and_is_never_written(sample):
    layouts = zip(sample.inputs.items(), ("cropped", "heads_first", "fused", "misaligned_base"), strict=False)
    strided = sample.given(**{name: laid_out(x, layout) for (name, x), layout in layouts})
    before = {name: x.clone() for name, x in strided.tensors.items()}
    # The gradient of a sum is one number, expanded along every axis.
    results = strided.results(lambda out: out.new_ones(()).expand_as(out))
    assert_same(strided.tensors, before)
    assert_agree(results, sample.results(torch.ones_like))


@differentiable
@fast_routes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_is_made_only_where_explain_says(sample, layout, route):
    name, x = list(activations(sample).items())[-1]
    decision = tileway.explain(sample.function, **sample.inputs | sample.options | {name: LAYOUTS[layout](x)})
    copies = [note.partition(":")[0] for note in decision.notes if "copied" in note]
    reads_any = route == "triton" and sample.function in (tileway.qat_attention, tileway.nvfp4_fake_quantize)
    assert copies == ([f"{name} is copied"] if layout in COPIED and not reads_any else [])


@in_each_precision
def test_an_empty_batch_gives_empty_results(draw):
    empty = draw(batch=0)
    results = empty.results()
    with tileway.use_route("reference"):
        expected = {name: x[:0] for name, x in draw(batch=1).results().items()}
    assert_same(results, expected)


@differentiable
def test_nan_stays_in_its_sample_and_head(sample):
    clean = sample.results()
    for x in activations(sample).values():
        x[1, 2, 0], x[1, x.shape[1] // 2, 0] = torch.nan, torch.inf
    results = sample.results()
    assert not results["out"].isfinite().all()
    for name, result in results.items():
        is_state = name == "dtext_state" or (name == "out" and sample.function is tileway.vdn.text_state)
        assert_same(*[(x[0], x[1].select(0 if is_state else 1, 1)) for x in (result, clean[name])])


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@among(TRAINED_BUT_THE_BRANCH, INT8["vsa"], INT8["block_sparse_attention"])
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "seq", "heads"])
def test_views_of_one_tensor_of_more_than_2_31_elements(draw, axis):
    # With three samples and heads every stride fits 32 bits, and only its product with an index does not.
    sample = draw(batch=3, heads=3)
    fused = torch.stack([x.movedim(axis, 0) for x in sample.inputs.values()], dim=1)
    far = far_apart(fused, 0)
    views = {name: x.movedim(0, axis) for name, x in zip(sample.inputs, far.unbind(1), strict=True)}
    assert_agree(sample.given(**views).results(), sample.results())


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@among(
    TRAINED_BUT_THE_BRANCH | {"topk_mask", "decode_attention", "merge_attention"},
    form("decode_attention", "decode_attention_with_a_write", partial(decode.writing, keys=24)),
)
@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_66_000_samples_or_heads(draw, axis, monkeypatch):
    """Three of them are repeated. A tensor has that axis where it is longer in a call with five."""
    add_in_one_order(monkeypatch)
    three, five = (draw(**{"batch": 1, "heads": 1, axis: count}) for count in (3, 5))

    def repeated(name, x):
        return x.repeat([1 if m == n else 22_000 for m, n in zip(x.shape, five.tensors[name].shape, strict=True)])

    results = three.given(**{name: repeated(name, x) for name, x in three.tensors.items()}).results()
    expected = three.results()
    for end in (slice, lambda length: slice(-length, None)):
        ends = {name: results[name][tuple(map(end, x.shape))].contiguous() for name, x in expected.items()}
        assert_agree(ends, expected)
