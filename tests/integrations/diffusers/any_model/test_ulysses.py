"""diffusers' Ulysses context parallelism, on two processes over gloo."""

import os
import subprocess
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from support.diffusion_models import EVERYWHERE, FLUX, MINIMAX, WAN, counts, diffusers, step, tiny
from tileway import RouteWarning
from tileway.integrations.diffusers import enable_attention


def sharded(name):
    model, inputs = tiny(name, num_layers=1)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    with patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it.
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2, mesh=mesh))
    return model, inputs


def one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=120))
    for name in (WAN, MINIMAX):  # Each rank has one head of all tokens, in their order.
        (model, inputs), (alone, _) = sharded(name), tiny(name, num_layers=1)
        dense = step(alone, inputs)
        handle, _ = (enable_attention(each, sparsity=0.7, **EVERYWHERE) for each in (model, alone))
        sparse = step(model, inputs)
        assert_close(sparse, step(alone, inputs))
        assert not torch.allclose(sparse, dense, atol=1e-4)
        assert_close(model(**inputs, return_dict=False)[0], dense)
        assert list(counts(handle).values()) == [1]
        assert {"gradients": 1} in counts(handle, "reasons").values()

    (model, inputs), (alone, _) = sharded(FLUX), tiny(FLUX, num_layers=1)
    handle = enable_attention(model, sparsity=0.7, **EVERYWHERE)
    with pytest.warns(RouteWarning, match="scatters this model's text"):
        assert_close(step(model, inputs), step(alone, inputs))
    assert (len(counts(handle)), counts(handle, "sparse")) == (2, {})
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":  # A process that has computed nothing can fork, so the ranks share its imports.
    torch.set_num_threads(1)
    assert all(getattr(diffusers, name) for name in (WAN, MINIMAX, FLUX))
    torch.multiprocessing.start_processes(one_rank, (sys.argv[1],), nprocs=2, start_method="fork")
