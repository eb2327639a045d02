"""A bad argument raises before any route is chosen, and the message names it. A good one gets the right route."""

import math

import pytest
import torch

from support.arguments import assert_refused, cases
from support.benchmarks import on_an_h100
from support.routes import CHIPS, ROUTES
from support.tensors import laid_out, noise
from support.vdn_branch import DIM, branch, prompt

Q, C = (2, 75, 2, DIM), 2 * DIM


@cases(
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"k": lambda: noise(*Q).half()}, TypeError, "k must be torch.bfloat16, got torch.float16"),
    ({"k": lambda: noise(2, 9, 2, DIM), "v": lambda: noise(2, 9, 2, DIM)}, ValueError, "k must have shape .*q's"),
    ({"grid": (5, 15)}, ValueError, "grid must hold 3 integers"),
    ({"grid": (5, 0, 5)}, ValueError, "each entry of grid must be at least 1, got 0"),
    ({"grid": (4, 3, 5)}, ValueError, "q must hold 60 tokens for grid"),
    ({"alpha": lambda: noise(2, 5, 2, DIM)}, TypeError, "alpha must be torch.float32, got torch.bfloat16"),
    ({"alpha": lambda: noise(2, 3, 2, DIM).float()}, ValueError, "alpha must have shape .*frames"),
    ({"beta": lambda: noise(*Q)}, ValueError, "beta must have shape"),
    ({"beta": lambda: noise(*Q[:3]).to("meta")}, ValueError, "beta must be on .* got meta"),
    ({"gate": 1.0}, TypeError, "gate must be a tensor, got float"),
    ({"gate": lambda: noise(*Q).float()}, TypeError, "gate must be torch.bfloat16, got torch.float32"),
    ({"gate": lambda: noise(*Q[:3], 1)}, ValueError, "gate must have shape"),
    ({"norm_weight": lambda: noise(C)}, ValueError, "norm_weight must have shape"),
    ({"k_conv": lambda: noise(C, 5, 5)}, TypeError, "k_conv must be a pair of tensors .*got Tensor"),
    ({"k_conv": lambda: [noise(C, 5, 5)]}, ValueError, "k_conv must be a pair of tensors .*got 1 entries"),
    ({"v_conv": lambda: (noise(C, 1, 5, 5), noise(C, 5))}, ValueError, r"v_conv\[0\] must have shape"),
    ({"v_conv": lambda: (noise(C, 5, 5), None)}, TypeError, r"v_conv\[1\] must be a tensor, got NoneType"),
    ({"text_state": lambda: noise(2, DIM, DIM)}, ValueError, "text_state must have shape"),
    ({"chunk": -1}, ValueError, "chunk must be at least 0, got -1"),
    ({"radius": 1.0}, TypeError, "radius must be an integer, got float"),
    ({"anchors": "first"}, ValueError, "anchors must be 'both' or .*got 'first'"),
    ({"rule": "delta"}, ValueError, "rule must be 'vdn_solve' or .*got 'delta'"),
    ({"bridge": None}, ValueError, "bridge must be 'alpha' or 'none', got None"),
    ({"eps": -1e-6}, ValueError, "eps must be at least 0"),
    ({"eps": math.nan}, ValueError, "eps must be finite"),
)
def test_linear_branch(changes, error, message):
    assert_refused(branch(), changes, error, message)


@cases(
    ({"k": lambda: noise(37, 2, DIM)}, ValueError, r"k must be \[batch, seq, heads, dim\]"),
    ({"v": lambda: noise(2, 36, 2, DIM)}, ValueError, "v must have shape .*k's shape"),
    ({"v": lambda: noise(2, 37, 2, DIM).half()}, TypeError, "v must be torch.bfloat16, got torch.float16"),
    ({"beta": lambda: noise(2, 37, 2).long()}, TypeError, "beta must be .*got torch.int64"),
    ({"rule": "vdn"}, ValueError, "rule must be .*got 'vdn'"),
)
def test_text_state(changes, error, message):
    assert_refused(prompt(), changes, error, message)


@pytest.mark.skipif("triton" not in ROUTES, reason="needs Triton")
@pytest.mark.parametrize("arch", CHIPS)
def test_every_chip_takes_triton(arch):
    assert [make().planned(arch).route for make in (branch, prompt)] == ["triton", "triton"]


@pytest.mark.skipif("triton" not in ROUTES, reason="needs Triton")
def test_explain_names_a_copy():
    sample = branch().moved("meta")
    views = {"k": laid_out(sample.inputs["k"], "fused"), "gate": laid_out(sample.inputs["gate"], "strided_dim")}
    assert sample.given(**views).planned("sm90").notes == ("gate is copied: its last axis is strided",)


@pytest.mark.parametrize("dim", [8, 96, 512])
def test_triton_gives_all_its_reasons(dim):
    decision = prompt(dim=dim, dtype=torch.float32).planned("sm90")
    assert decision.route == "reference"
    assert decision.refused["triton"][-2:] == [
        "dtype is float32, needs bfloat16 or float16",
        f"head size is {dim}, needs a power of two from 16 to 256",
    ]


def test_the_gpu_benchmarks_reach_a_child_and_time_what_their_targets_name():
    benchmarks = on_an_h100("linear_branch")
    peers = {mode: {peer.name for peer in each.peers} for each in benchmarks for mode in each.modes}
    assert len(benchmarks[0].targets) == 4
    for target in benchmarks[0].targets:
        assert set(target.peers) <= peers[target.mode]
        assert target.over in (None, *peers)
