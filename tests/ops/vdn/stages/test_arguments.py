"""A bad argument raises before any route is chosen, and the message names it."""

import math

import pytest
import torch

from support.arguments import assert_refused, cases
from support.routes import only
from support.tensors import noise
from support.vdn_stages import conv, epilogue, gather, prep, silu

pytestmark = [pytest.mark.usefixtures("route"), only("reference")]


def refused(sample, *case):
    sample()  # the checks must outlive a good call, which is remembered
    assert_refused(sample, *case)


def with_bound(pair):
    return [(0, 6)] * 3 + [pair] + [(0, 6)] * 3


@cases(
    ({"x": None}, TypeError, "x must be a tensor, got NoneType"),
    ({"x": lambda: noise(6, 11, 2, 128)}, ValueError, r"x must be \[frames, per_frame, channels\]"),
    ({"x": lambda: noise(6, 11, 256).int()}, TypeError, "x must be torch.bfloat16 .*got torch.int32"),
    ({"heads": 3}, ValueError, r"x must have shape \(6, 11, 384\) \(heads \* head_dim"),
    ({"heads": 2.0}, TypeError, "heads must be an integer, got float"),
    ({"heads": -2, "head_dim": -128}, ValueError, "heads must be at least 0, got -2"),
    ({"weight": lambda: noise(256, 3)}, ValueError, r"weight must have shape \(256, 5\)"),
    ({"weight": lambda: noise(256, 5).to("meta")}, ValueError, "weight must be on .* got meta"),
    ({"l2norm": 1}, TypeError, "l2norm must be True or False, got int"),
    ({"frame_major": None}, TypeError, "frame_major must be True or False, got NoneType"),
)
def test_temporal_conv_act(changes, error, message):
    refused(conv(), changes, error, message)


@cases(
    ({"tokens": lambda: noise(66, 256)}, ValueError, r"tokens must be \[tokens, heads, dim\]"),
    ({"tokens": lambda: noise(66, 2, 0)}, ValueError, "tokens must have dim > 0"),
    ({"per_frame": 12}, ValueError, "per_frame must divide the 66 tokens, got 12"),
    ({"per_frame": 0}, ValueError, "per_frame must be at least 1, got 0"),
    ({"per_frame": True}, TypeError, "per_frame must be an integer, got bool"),
)
def test_silu_l2norm(changes, error, message):
    refused(silu(), changes, error, message)


@cases(
    ({"frames": 5}, ValueError, r"key must have shape \(55, 2, 128\) \(frames \* per_frame"),
    ({"frames": -6, "per_frame": -11}, ValueError, "frames must be at least 0, got -6"),
    ({"value": lambda: noise(66, 2, 64)}, ValueError, r"value must have shape \(66, 2, 128\)"),
    ({"value": lambda: noise(66, 2, 128).half()}, TypeError, "value must be torch.bfloat16, got torch.float16"),
    ({"beta": lambda: noise(66, 2, 1)}, ValueError, r"beta must have shape \(66, 2\)"),
    ({"beta": 0.5}, TypeError, "beta must be a tensor, got float"),
)
def test_frame_stats_prep(changes, error, message):
    refused(prep(), changes, error, message)


@cases(
    ({"readout": lambda: noise(66, 2, 128)}, ValueError, r"readout must be \[frames, heads, per_frame, dim\]"),
    ({"weight": lambda: noise(256)}, ValueError, r"weight must have shape \(128,\)"),
    ({"gate": lambda: noise(66, 1, 128)}, ValueError, r"gate must have shape \(66, 2, 128\)"),
    ({"gate": lambda: noise(66, 2, 128).float()}, TypeError, "gate must be torch.bfloat16, got torch.float32"),
    ({"eps": -1e-6}, ValueError, "eps must be at least 0"),
    ({"eps": math.nan}, ValueError, "eps must be finite"),
    ({"eps": None}, TypeError, "eps must be a number, got NoneType"),
)
def test_linear_epilogue(changes, error, message):
    refused(epilogue(), changes, error, message)


@cases(
    ({"prefix": lambda: noise(7, 2, 16, 32)}, ValueError, r"prefix must have shape \(7, 2, 32, 32\)"),
    ({"suffix": lambda: noise(7, 2, 32, 32)}, TypeError, "suffix must be torch.float32, got torch.bfloat16"),
    ({"alpha": lambda: noise(7, 2)}, ValueError, r"alpha must have shape \(7, 2, 32\)"),
    ({"text_state": lambda: noise(1, 2, 32, 32)}, ValueError, r"text_state must have shape \(2, 32, 32\)"),
    ({"bridge": "beta"}, ValueError, "bridge must be 'alpha' or 'none', got 'beta'"),
    ({"out_dtype": torch.int32}, TypeError, "out_dtype must be .*got torch.int32"),
    ({"out_dtype": "bf16"}, TypeError, "out_dtype must be .*got 'bf16'"),
    ({"bounds": lambda: torch.zeros(7, 2)}, TypeError, "bounds must be a list of .* pairs, got Tensor"),
    ({"bounds": [(0, 6)] * 6}, ValueError, "bounds must hold a pair for each of prefix's 7 frames, got 6"),
    ({"bounds": with_bound(3)}, TypeError, r"bounds\[3\] must be a \(lo, hi\) pair, got 3"),
    ({"bounds": with_bound((0, 3, 6))}, ValueError, r"bounds\[3\] must hold 2 integers, got \(0, 3, 6\)"),
    ({"bounds": with_bound((0, 6.0))}, TypeError, r"bounds\[3\] must hold integers, got \(0, 6.0\)"),
    ({"bounds": with_bound((4, 9))}, ValueError, r"bounds\[3\] must have lo <= 3 <= hi, got \(4, 9\)"),
    ({"bounds": with_bound((-9, -5))}, ValueError, r"bounds\[3\] must have lo <= 3 <= hi, got \(-9, -5\)"),
)
def test_gather_linear_state(changes, error, message):
    refused(gather(), changes, error, message)
