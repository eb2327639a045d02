"""What the QAT family gives to `bench`: its check of a result, its peer, and records that a child can receive."""

import sys
from types import SimpleNamespace

import pytest
import torch

import tileway
from support.benchmarks import on_an_h100
from tileway.measure.bench import _warm_up
from tileway.measure.cases import Mode, Peer, Workload
from tileway.measure.dense import dense_attention
from tileway.measure.families.qat import benchmarks
from tileway.measure.families.qat.cases import CASES

CPU = torch.device("cpu")


@pytest.fixture
def workload():
    torch.manual_seed(0)
    return CASES["qat_attention"].benchmarks(CPU)[0].prepare(CPU)


def test_the_check_notices_weights_that_are_not_rounded(workload):
    assert workload.check(workload.call(**workload.inputs)).error < 1e-5
    rounded = map(tileway.nvfp4_fake_quantize, workload.inputs.values())
    assert not workload.check(dense_attention(CPU).call(*rounded)).ok


def test_fastvideo_gets_its_training_arguments_and_no_copy(workload, monkeypatch):
    def attention(q, k, v, causal, scale, *options):
        assert options == (True, False, True, True, False, True, True, False, False, False)
        assert [x.data_ptr() for x in (q, k, v)] == [x.data_ptr() for x in workload.inputs.values()]
        operands = (x.transpose(1, 2) for x in (q, k, v))
        return tileway.qat_attention(*operands, causal=causal, scale=scale, kv_tile=32).transpose(1, 2)

    monkeypatch.setitem(sys.modules, benchmarks._FASTVIDEO_MODULE, SimpleNamespace(attention=attention))
    assert benchmarks.FASTVIDEO.why_absent() == ""
    assert workload.check(benchmarks.FASTVIDEO.call(**workload.inputs)).error < 1e-5
    monkeypatch.setitem(sys.modules, benchmarks._FASTVIDEO_MODULE, None)
    assert "cannot be used" in benchmarks.FASTVIDEO.why_absent()


def test_the_stand_ins_default_takes_32_keys_a_tile(workload):
    out = benchmarks.STAND_IN.call(**workload.inputs)
    assert torch.equal(out, workload.call(**workload.inputs, kv_tile=32))
    assert not torch.equal(out, workload.call(**workload.inputs))


@pytest.mark.parametrize("op", CASES)
def test_the_gpu_records_reach_a_child(op):
    (benchmark,) = on_an_h100(op)
    for target in benchmark.targets:
        assert target.mode in benchmark.modes
        assert set(target.peers) <= {peer.name for peer in benchmark.peers}


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (Mode.FORWARD, ["inference"]),
        (Mode.TRAINING_FORWARD, ["forward"]),
        (Mode.BACKWARD, ["backward"]),
        (Mode.TRAINING, ["forward", "backward"]),
    ],
)
def test_a_mode_times_its_passes_and_no_other(mode, expected):
    passes = []

    def call(x):
        out = x * x
        passes.append("forward" if out.requires_grad else "inference")
        if out.requires_grad:
            out.register_hook(lambda _: passes.append("backward"))
        return out

    timed, *_ = _warm_up(Peer("toy", call, yardstick=True), Workload({"x": torch.ones(2)}, call, None), mode)
    passes.clear()
    timed(), timed()
    assert passes == 2 * expected
