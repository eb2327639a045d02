"""The stress tests notice what they are meant to. Each fault here is planted in a call on `reference`."""

from dataclasses import replace
from functools import wraps

import pytest
import torch

import tileway
from support import decode
from support.operations import SAMPLES
from support.routes import HAS_GPU, only
from support.stress import GENERATORS
from support.stress.decode import Cached
from support.stress.dice import Dice
from support.stress.guard import Guard
from support.stress.trial import Trial

SEED = 5


def beside(x, offset):
    """The element of `x`'s memory that lies so far from its first."""
    return x.detach().as_strided((), (), x.storage_offset() + offset)


@pytest.mark.parametrize("name", GENERATORS)
def test_one_wrong_row_of_any_result_is_found(name):
    trial = GENERATORS[name](Dice(SEED, is_small=True))
    with tileway.use_route("reference"):
        results = trial.sample.results(torch.randn_like)
        expected = {name: results[name] for name in trial.counterpart(results).results()}
    for result, x in results.items():
        rows = x.clone().view(-1, x.shape[-1])
        row = rows.float().nan_to_num(0, 0, 0).norm(dim=1).argmax()
        rows[row] = ~rows[row] if x.dtype == torch.bool else 0.6 * rows[row]
        ratios = trial.rule(results | {result: rows.view(x.shape)}, expected)
        assert max(each.max() for each in ratios.values()) > 1 or not x.any(), result


@pytest.mark.parametrize(
    ("mishap", "fault"),
    [
        (lambda x, out: beside(out, out.numel()).zero_(), "2 bytes beside an allocation"),
        (lambda x, out: beside(out, -1).zero_(), "2 bytes beside an allocation"),
        (lambda x, out: beside(x, -1).zero_(), "2 bytes in or beside an argument"),
        (lambda x, out: beside(x, 0).neg_(), "1 bytes in or beside an argument"),
        (lambda x, out: beside(out, 0).copy_(beside(x, -1)), "out is wrong in 1 of"),
    ],
    ids=["write after", "write before", "write beside an input", "write to an input", "read beside an input"],
)
def test_a_stray_access_is_found(mishap, fault):
    @wraps(tileway.vdn.silu_l2norm)
    def straying(tokens, **options):
        out = tileway.vdn.silu_l2norm(tokens, **options)
        mishap(tokens, out)
        return out

    dice = Dice(SEED)
    rule, sample = GENERATORS["silu_l2norm"](dice).rule, SAMPLES["silu_l2norm"]()
    (found,) = Trial(replace(sample, function=straying), rule).faults(dice, "reference")
    assert fault in found


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_cache_write_that_is_lost_is_found(is_lost):
    @wraps(tileway.decode_attention)
    def losing(v, **others):
        return tileway.decode_attention(v=v.clone() if is_lost else v, **others)

    dice = Dice(SEED)
    trial = GENERATORS["decode_attention"](dice)
    sample = replace(decode.attention(append=True), function=losing)
    found = Cached(sample, trial.rule).faults(dice, "reference")
    assert any("in or beside an argument" in fault for fault in found) if is_lost else found == []


@pytest.mark.heavy
@only("cubin" if HAS_GPU else "triton")
@pytest.mark.parametrize("name", ["vsa", "qat_attention", "decode_attention", "draft_attention", "temporal_conv_act"])
def test_the_results_of_the_fast_routes_lie_between_bands(name, route):
    sample = SAMPLES[name](batch=7)  # a size of its own, since an earlier plan would keep its allocator
    with Guard().allocating() as guard:
        results = sample.results()
    assert [result for result, x in results.items() if not guard.owns(x)] == []
