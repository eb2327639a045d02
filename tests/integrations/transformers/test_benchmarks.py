"""`tileway bench transformers`: both sides take the same decode steps, and the check sees attention."""

import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch

import tileway
from tileway.measure.suites import transformers as suite

pytest.importorskip("transformers")

on_each_run = pytest.mark.parametrize("run", suite.SMALL, ids=lambda run: run.name)
CPU = torch.device("cpu")


def prepared(run):
    torch.manual_seed(0)
    (benchmark,) = (each for each in suite.SUITE.benchmarks(CPU) if each.shape == run.name)
    return benchmark.prepare(CPU), *benchmark.peers


@on_each_run
def test_every_call_takes_the_same_steps_and_no_prefill(run):
    workload, sdpa = prepared(run)
    with patch("tileway.decode_attention", wraps=tileway.decode_attention) as spy:
        calls = [each.call(**workload.inputs) for each in (workload, sdpa, workload)]
    assert [workload.check(logits).error < 1e-4 for logits in calls] == [True] * 3
    assert {logits.shape for logits in calls} == {(run.batch, run.steps, run.words)}
    assert [call.args[0].shape[1] for call in spy.call_args_list] == [1] * 2 * run.steps * run.layers


@on_each_run
def test_the_check_sees_attention_to_the_wrong_keys(run):
    workload, _ = prepared(run)
    with patch("tileway.decode_attention", partial(tileway.decode_attention, window=run.cached // 2)):
        assert not workload.check(workload.call(**workload.inputs)).ok


def test_an_h100_gets_targets_in_records_that_reach_a_child():
    with patch("torch.cuda.get_device_name", return_value="NVIDIA H100"):
        benchmarks = pickle.loads(pickle.dumps(suite.SUITE.benchmarks(torch.device("cuda"))))
    assert [[target.value for target in each.targets] for each in benchmarks] == [[1.0, 1.1], [1.15, 1.5]]
    assert {target.peers for each in benchmarks for target in each.targets} == {(benchmarks[0].peers[0].name,)}
