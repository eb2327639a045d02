"""The benchmarks that `bench` would run on an H100, made on any machine."""

import pickle
from unittest.mock import patch

import torch

from tileway.measure.cases import cases_of
from tileway.routing import operations


def on_an_h100(op):
    """An operation's benchmarks and those of its sweep, as a child process receives them."""
    cases, gpu = cases_of(operations()[op]), torch.device("cuda")
    with (
        patch("torch.cuda.get_device_name", return_value="NVIDIA H100"),
        patch("tileway.measure.dense._cudnn_runs", return_value=True),
    ):
        sent = [*cases.benchmarks(gpu), *(cases.sweep(gpu).points.values() if cases.sweep else ())]
    return pickle.loads(pickle.dumps(sent))
