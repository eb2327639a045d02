"""The benchmark's check tells a right step from a wrong one."""

import pytest
import torch

from tileway.integrations.diffusers import processor
from tileway.measure.suites.diffusers import vsa as suite

pytest.importorskip("diffusers")
CPU = torch.device("cpu")


@torch.no_grad()
def test_the_check_passes_a_right_step_and_fails_wrong_ones(monkeypatch):
    (benchmark,) = suite.benchmarks(CPU)
    workload = benchmark.prepare(CPU)
    out, dense = workload.call(**workload.inputs), benchmark.peers[0].call(**workload.inputs)
    assert workload.check(out).ok
    assert out.shape == dense.shape
    assert not torch.allclose(out, dense, atol=1e-3)

    assert not workload.check(out / 0).ok
    vsa = processor.vsa
    for mistake in ({"sparsity": 0.76, "topk": None}, {"gate": 0.0}):  # The first takes one tile too many.
        monkeypatch.setattr(processor, "vsa", lambda *qkv, mistake=mistake, **rest: vsa(*qkv, **rest | mistake))
        assert not workload.check(out).ok
