"""A bad argument of `attention` is named, with what came and what was expected."""

import torch

from support.arguments import assert_refused, cases
from support.attention import masked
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
    ({"k": lambda: noise(2, 150, 2, 64).requires_grad_()}, RuntimeError, "attention is inference only, but k requires"),
)
def test_a_bad_argument(changes, error, message):
    assert_refused(masked(), changes, error, message)
