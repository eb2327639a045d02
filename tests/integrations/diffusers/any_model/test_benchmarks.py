"""The benchmarks of `enable_attention` have their targets, and their check tells a right step from a wrong one."""

import pickle
from unittest.mock import Mock, patch

import pytest
import torch

from tileway.integrations.takeover import calls
from tileway.measure.suites.diffusers import SUITE, attention, models

pytest.importorskip("diffusers")
CPU = torch.device("cpu")


@pytest.mark.parametrize("benchmark", attention.benchmarks(CPU), ids=lambda each: f"{each.shape}, {each.values}")
@torch.no_grad()
def test_the_check_passes_a_right_step_and_fails_wrong_ones(benchmark, monkeypatch):
    workload = benchmark.prepare(CPU)
    out, dense = workload.call(precision="int8", **workload.inputs), benchmark.peers[0].call(**workload.inputs)
    assert workload.check(out).ok
    assert torch.allclose(out, dense, atol=1e-4) == (benchmark.values == "sparsity 0")
    assert not workload.check(out / 0).ok

    right = calls.attention
    monkeypatch.setattr(calls, "attention", lambda q, k, v, **options: right(q, k, v * 1.1, **options))
    assert not workload.check(out).ok
    monkeypatch.setattr(calls, "_route_obstacle", lambda *_: "no route")
    with pytest.warns(UserWarning, match="no route"):
        assert "0 of 2 blocks" in str(workload.check(out))


@torch.no_grad()
def test_hunyuanvideo_also_runs_without_its_mask_and_gives_the_same_step(monkeypatch):
    inputs, (masked, unmasked) = models.SMALL_HUNYUAN.inputs(CPU), models.dense_peers(models.SMALL_HUNYUAN)
    expected, sdpa = masked.call(**inputs), Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    torch.testing.assert_close(unmasked.call(**unmasked.arrange(**inputs)), expected)
    assert [call.kwargs["attn_mask"] for call in sdpa.call_args_list[-2:]] == [None, None]


def test_on_an_h100_each_has_a_name_of_its_own_and_targets_of_speed_and_memory():
    with patch("torch.cuda.get_device_name", return_value="NVIDIA H100"):
        sent = pickle.loads(pickle.dumps(SUITE.benchmarks(torch.device("cuda"))))
    assert len({(each.shape, each.values) for each in sent}) == len(sent) == 8
    assert all({target.memory for target in each.targets} == {False, True} for each in sent)
    assert all(target.peers == tuple(peer.name for peer in each.peers) for each in sent for target in each.targets)
