"""Samples for compute-sanitizer, whose yardsticks run on the CPU: it would check cuBLAS's kernels too."""

from dataclasses import replace

import torch

import tileway
from support import decode, draft
from support.tensors import assert_same


def judged_on_cpu(sample):
    """The same call, with a `plain` that runs on the CPU. That of `vsa` is given the tiles that the route chooses."""
    choice = {"mask": sample(return_mask=True)[1]} if sample.function is tileway.vsa else {}

    def on_cpu(**arguments):
        return sample.plain(**{name: x.cpu() if torch.is_tensor(x) else x for name, x in (arguments | choice).items()})

    return replace(sample, plain=on_cpu)


def near(sample):
    decode.assert_near(sample(), sample.moved("cpu").truth())


def follows(sample):
    draft.assert_follows(sample(), sample.moved("cpu").truth())


def exact(sample):
    assert_same(sample().cpu(), sample.moved("cpu").truth().float())
