"""A bad argument of `attention` is named, with what came and what was expected. `explain` judges a good one."""

import pytest
import torch

import tileway
from support.arguments import assert_refused, cases
from support.attention import masked, sparse_with_everything
from support.routes import CHIPS
from support.tensors import coins, noise


def keys_and_values(*shape):
    return dict.fromkeys("kv", lambda: noise(*shape))


@cases(
    (keys_and_values(1, 150, 2, 64), ValueError, r"k must have shape \(2, 150, 2, 64\) .*got \(1, 150, 2, 64\)"),
    (keys_and_values(2, 150, 2, 32), ValueError, r"k must have shape .*q's batch and dim.*got \(2, 150, 2, 32\)"),
    (keys_and_values(2, 150, 3, 64), ValueError, "q's heads must be a multiple of k's, got 4 and 3"),
    (keys_and_values(2, 150, 8, 64), ValueError, "q's heads must be a multiple of k's, got 4 and 8"),
    (keys_and_values(2, 150, 0, 64), ValueError, "q's heads must be a multiple of k's, got 4 and 0"),
    ({"v": lambda: noise(2, 149, 2, 64)}, ValueError, r"v must have shape .*k's shape.*got \(2, 149, 2, 64\)"),
    ({"v": lambda: noise(2, 150, 2, 64, dtype=torch.float16)}, TypeError, "v must be torch.bfloat16, got"),
    ({"key_mask": lambda: coins(2, 70)}, ValueError, r"key_mask must have shape \(2 or 1, 150\) .*got \(2, 70\)"),
    ({"key_mask": lambda: coins(3, 150)}, ValueError, r"key_mask must have shape .*got \(3, 150\)"),
    ({"key_mask": lambda: coins(150)}, ValueError, r"key_mask must have shape .*got \(150,\)"),
    ({"key_mask": lambda: coins(2, 1, 1, 150)}, ValueError, r"key_mask must have shape .*got \(2, 1, 1, 150\)"),
    ({"key_mask": lambda: coins(2, 150).long()}, TypeError, "key_mask must be torch.bool, got torch.int64"),
    ({"key_mask": lambda: noise(2, 150)}, TypeError, "key_mask must be torch.bool, got torch.bfloat16"),
    ({"scale": float("inf")}, ValueError, "scale must be finite, got inf"),
    ({"sparsity": 1}, ValueError, r"sparsity must lie in \[0, 1\), got 1.0"),
    ({"sparsity": -0.1}, ValueError, r"sparsity must lie in \[0, 1\), got -0.1"),
    ({"sparsity": float("nan")}, ValueError, "sparsity must be finite, got nan"),
    ({"sparsity": None}, TypeError, "sparsity must be a number, got NoneType"),
    ({"sparsity": True}, TypeError, "sparsity must be a number, got bool"),
    ({"return_blocks": True}, ValueError, "return_blocks needs a sparsity above 0"),
    ({"sparsity": 0.5, "return_blocks": 1}, TypeError, "return_blocks must be True or False, got int"),
    ({"prefix": -1}, ValueError, "prefix must be at least 0, got -1"),
    ({"suffix": (3,)}, TypeError, "suffix must be an integer, got tuple"),
    ({"prefix": 3}, ValueError, "prefix and suffix need as many queries as keys, got 70 and 150"),
    ({"sparsity": 0.5, "suffix": 3}, ValueError, "need as many queries as keys, got 70 and 150"),
    (
        {"q": lambda: noise(2, 150, 4, 64), "prefix": 100, "suffix": 51},
        ValueError,
        "prefix and suffix must together be at most the 150 tokens, got 100 and 51",
    ),
    ({"k": lambda: noise(2, 150, 2, 64).requires_grad_()}, RuntimeError, "attention is inference only, but k requires"),
)
def test_a_bad_argument(changes, error, message):
    assert_refused(masked(), changes, error, message)


@pytest.mark.parametrize("chip", CHIPS)
def test_explain_gives_a_sparse_call_the_route_of_a_dense_one(chip):
    decision = sparse_with_everything().planned(chip)
    assert decision.route == masked().planned(chip).route != "reference"


@pytest.mark.parametrize("side", ["q", "k"])
def test_the_fast_routes_refuse_more_than_2_25_tokens_with_sparsity(side):
    def route(tokens, sparsity):
        q, k = (
            torch.empty(1, tokens if each == side else 64, 1, 64, dtype=torch.bfloat16, device="meta") for each in "qk"
        )
        return tileway.explain(tileway.attention, q, k, k, sparsity=sparsity, arch="sm90").route

    assert "reference" not in (route(2**25, 0.9), route(2**25 + 1, 0))
    assert route(2**25 + 1, 0.9) == "reference"
    with tileway.use_route("triton"), pytest.raises(tileway.RouteError, match="33,554,432 with sparsity"):
        route(2**25 + 1, 0.9)
