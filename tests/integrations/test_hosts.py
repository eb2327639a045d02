"""The integrations' questions to the selector: the answers, their cache, and that tracing sees only constants."""

from unittest.mock import Mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tileway
from tileway.integrations.fastvideo.kernel import block_sparse_attn_sm100a
from tileway.integrations.transformers import decode
from tileway.routing import hosts

BF16 = torch.bfloat16


def decode_call(empty, dim):
    return (empty(1, 1, 1, dim),) * 3


@pytest.mark.parametrize(
    ("dtype", "dim", "width", "expected"),
    [
        (BF16, 64, 64, True),
        (torch.float16, 512, 512, True),
        (BF16, 576, 512, True),
        (BF16, 96, 96, True),
        (BF16, 100, 100, False),
        (BF16, 192, 128, False),
        (BF16, 0, 0, False),
        (torch.float32, 128, 128, False),
        (torch.int32, 128, 128, False),
    ],
)
def test_which_steps_transformers_gives_to_decode_attention(dtype, dim, width, expected):
    assert decode.has_fast_route(dtype, dim, width) is expected


@pytest.mark.parametrize(
    ("dtype", "dim", "tokens", "expected"),
    [
        (BF16, 128, 128, True),
        (BF16, 64, 512, True),
        (BF16, 32, 128, True),
        (BF16, 36, 128, False),
        (torch.float32, 64, 128, False),
    ],
)
def test_which_calls_fastvideo_is_told_are_supported(dtype, dim, tokens, expected):
    with FakeTensorMode():
        q, sizes = (
            torch.empty(1, 2, tokens, dim, dtype=dtype, device="cuda"),
            torch.empty(2, dtype=torch.int32, device="cuda"),
        )
    assert block_sparse_attn_sm100a.is_supported(q, sizes) is expected


@pytest.mark.parametrize("route", ["cubin", "triton", "reference"])
def test_an_override_changes_no_answer(route):
    predicate = hosts.fast_route_predicate("decode_attention", decode_call)
    with tileway.use_route(route):
        assert (predicate(BF16, 128), predicate(BF16, 100)) == (True, False)


def test_the_selector_is_asked_once_for_each_dtype_and_size():
    example = Mock(side_effect=decode_call)
    predicate = hosts.fast_route_predicate("decode_attention", example)
    assert [predicate(BF16, dim) for dim in (128, 100, 128, 100)] == [True, False, True, False]
    assert example.call_count == 2


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.predicate = hosts.fast_route_predicate("decode_attention", decode_call)

    def forward(self, x):
        assert not self.predicate(torch.float32, 128)  # One graph may hold several answers.
        return x + 1 if self.predicate(x.dtype, x.shape[1]) else x - 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_caller_is_one_graph_for_each_answer(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Branching(), backend="eager", fullgraph=True, dynamic=dynamic)
    assert [compiled(torch.zeros(2, dim, dtype=BF16))[0, 0].item() for dim in (128, 100, 64)] == [1, -1, 1]


def test_an_exported_caller_keeps_nothing_of_the_question():
    program = torch.export.export(Branching(), (torch.zeros(2, 128, dtype=BF16),), strict=False)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [torch.ops.aten.add.Tensor]
