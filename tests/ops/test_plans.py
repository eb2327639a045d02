"""Eager calls reuse a plan only while nothing that it was made from has changed."""

import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tileway
from tileway.ops import plans
from tileway.routing import config


@pytest.fixture
def qkv():
    return torch.randn(1, 1, 2, 8), torch.randn(1, 5, 2, 8), torch.randn(1, 5, 2, 8)


def test_equal_signatures_share_a_plan_and_others_do_not():
    find, x = plans.Plans(lambda *_: object()).find, torch.zeros(9, 4)
    assert find((x[:4], 1)) is find((x[4:8].clone(), 1))
    tensors = x[:4], x[:5], x[:4].T, x[:4].int(), x.flatten()[1:17].view(4, 4), x[:4].clone().requires_grad_()
    calls = [*((each, 1) for each in tensors), *((x[:4], number) for number in (2, 1.0, True, None))]
    assert len({find(call) for call in calls}) == len(calls)


@pytest.mark.parametrize("tracks", [False, True])
def test_the_latest_plan_serves_no_other_signature(tracks):
    find, x = plans.Plans(lambda *_: object()).find, torch.zeros(4, 4, requires_grad=tracks)
    misaligned = torch.zeros(17, requires_grad=tracks)[1:].view(4, 4)
    tensors = x[:3], x.T, x.double(), x.to("meta"), x.to_sparse(), torch._neg_view(x), misaligned, None, 1
    others = [*((each, 1) for each in tensors), *((x, number) for number in (2, 1.0, True, None, x[0, 0] + 1))]
    for call in [*others, (x.detach().requires_grad_(not tracks), 1)]:
        plan = find((x, 1))
        assert find((x, 1)) is find((x.clone(), 1)) is plan
        assert find(call) is not plan


def test_sequences_count_by_their_values_and_types():
    find, x, grid = plans.Plans(lambda *_: object()).find, torch.zeros(4), [1, 2]
    plan = find((x, grid))
    assert find((x, [1, 2])) is find((x, grid)) is plan
    grid[0] = 3
    assert len({plan, *(find((x, other)) for other in (grid, [1.0, 2], [True, 2], [[1], 2], (1, 2), "[1, 2]"))}) == 7


def test_ever_new_shapes_leave_a_bounded_number_of_plans():
    known, x = plans.Plans(lambda *_: object()), torch.zeros(2 * plans.MOST_PLANS + 2)
    for length in range(len(x)):
        known.find((x[:length],))
    assert len(known.known) <= plans.MOST_PLANS


def test_a_plan_holds_no_tensor(qkv):
    q = qkv[0].repeat(1, 1, 7, 1)
    watched = weakref.ref(q), weakref.ref(tileway.decode_attention(q, *qkv[1:]))
    del q
    assert [each() for each in watched] == [None, None]


def test_values_and_grad_mode_count_on_every_call(qkv):
    lengths = torch.tensor([5])
    tileway.decode_attention(*qkv, lengths=lengths)
    with pytest.raises(ValueError, match="lengths"):
        tileway.decode_attention(*qkv, lengths=lengths.add_(1))
    with torch.no_grad():
        tileway.decode_attention(qkv[0].requires_grad_(), *qkv[1:])
    with pytest.raises(RuntimeError, match="q requires grad"):
        tileway.decode_attention(*qkv)


def test_each_kind_of_override_reaches_a_repeated_call(qkv, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    tileway.decode_attention(*qkv)
    with tileway.use_route("cubin"), pytest.raises(tileway.RouteError, match="use_route"):
        tileway.decode_attention(*qkv)
    config.set_route("decode_attention", "cubin")
    with pytest.raises(tileway.RouteError, match=r"routes\.toml"):
        tileway.decode_attention(*qkv)
    config.unset_route("decode_attention")
    monkeypatch.setenv("TILEWAY_ROUTE", "cubin")
    with pytest.raises(tileway.RouteError, match="TILEWAY_ROUTE"):
        tileway.decode_attention(*qkv)


def test_another_process_changes_the_route_within_a_moment(qkv, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(config, "time", SimpleNamespace(monotonic=lambda: now, time_ns=time.time_ns))
    tileway.decode_attention(*qkv)
    config.path().parent.mkdir()
    config.path().write_text('version = 1\n[routes]\ndecode_attention = "cubin"\n')
    now += 2 * config.RECENT_SECONDS
    with pytest.raises(tileway.RouteError, match=r"routes\.toml"):
        tileway.decode_attention(*qkv)


def test_a_dispatch_mode_sees_the_operator(qkv):
    expected, seen = tileway.decode_attention(*qkv), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **(kwargs or {}))

    with Watch():
        assert torch.equal(tileway.decode_attention(*qkv), expected)
    assert "tileway::decode_attention" in seen
