"""Fine-tuning with LoRA and with FSDP2: the documented recipes, and the orders that would lose the gates."""

import copy
import os
import subprocess
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

from support.wan import clip, diffusers, gates_of, gradients, random_gates, snapshot, step, wan
from tileway.integrations.diffusers import enable_vsa

TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
RECIPE = r'enable_vsa first.*modules_to_save=\["to_gate_compress"\]'


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": TARGETS} | options)


def train(model, inputs=None):
    step(model, inputs).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.fixture
def _no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*gates")
        yield


@pytest.mark.usefixtures("_no_warning")
def test_the_lora_recipe_trains_saves_and_loads_the_gates(tmp_path):
    model = wan()
    enable_vsa(model, 0.5, "zeros", (2, 8, 4))
    model.add_adapter(lora(modules_to_save=["to_gate_compress"]))
    model.enable_gradient_checkpointing()
    train(model)
    assert all(x.any() for x in gates_of(model).values() if x.requires_grad)
    model.save_lora_adapter(tmp_path / "adapter")
    model.save_config(tmp_path / "adapter")

    loaded = wan()
    enable_vsa(loaded, gates=tmp_path / "adapter")
    loaded.load_lora_adapter(tmp_path / "adapter", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert_close(step(loaded), step(model))

    model.fuse_lora()
    model.unload_lora()
    model.save_pretrained(tmp_path / "fused")
    fused = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "fused")
    enable_vsa(fused, gates="auto")
    assert_close(step(fused), step(loaded))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "copy"])
def test_new_gates_that_an_adapter_froze_warn_once(duplicate):
    enable_vsa(model := wan(), gates="zeros")
    model = duplicate(model)
    model.add_adapter(lora())
    with pytest.warns(UserWarning, match=f"zero and frozen.*{RECIPE}") as caught:
        [step(model) for _ in range(2)]
    assert len(caught) == 1


def test_gates_that_an_adapter_will_not_save_warn():
    model = wan()
    model.add_adapter(lora())
    enable_vsa(model, gates="zeros")
    with pytest.warns(UserWarning, match=f"will not save them.*{RECIPE}"):
        step(model)


@pytest.mark.slow
def test_a_compiled_model_warns_too():
    torch.compiler.reset()
    enable_vsa(model := wan(num_layers=1), gates="zeros")
    model.add_adapter(lora(target_modules=["proj_out"]))
    with pytest.warns(UserWarning, match="zero and frozen"):
        step(torch.compile(model, fullgraph=True, backend="eager"))


@pytest.mark.parametrize("gates", [None, "zeros"])
def test_an_adapter_that_came_before_its_gates_warns(gates):
    model = wan()
    model.add_adapter(lora(modules_to_save=["to_gate_compress"]))
    with pytest.warns(UserWarning, match="could not reach its gates"):
        enable_vsa(model, gates=gates)


@pytest.mark.usefixtures("_no_warning")
@pytest.mark.parametrize(("gates", "targets"), [(random_gates(), TARGETS), ("zeros", [*TARGETS, "to_gate_compress"])])
def test_trained_gates_may_stay_frozen_and_new_ones_may_be_low_rank(gates, targets):
    enable_vsa(model := wan(), gates=gates)
    model.add_adapter(lora(target_modules=targets))
    train(model)
    assert not model.blocks[0].to_gate_compress.weight.requires_grad


@pytest.mark.usefixtures("_no_warning")
@torch.no_grad()
def test_auto_joins_a_model_with_an_adapter_for_inference(tmp_path):
    enable_vsa(model := wan(), gates=random_gates())
    model.save_pretrained(tmp_path)
    loaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path)
    loaded.add_adapter(lora())
    enable_vsa(loaded, gates="auto")
    assert_close(step(loaded), step(model))


def shard(model, **options):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.fixture
def _two_ranks():
    """This process as the first of two, in PyTorch's group that communicates nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_two_ranks")
@pytest.mark.parametrize(
    "distribute",
    [
        shard,
        lambda model: fully_shard(model.blocks[1], mesh=dist.init_device_mesh("cpu", (2,))),
        lambda model: fully_shard(torch.nn.Sequential(model), mesh=dist.init_device_mesh("cpu", (2,))),
        lambda model: torch.nn.parallel.DistributedDataParallel(model, init_sync=False),
    ],
    ids=["sharded", "one block", "sharded from outside", "DDP"],
)
def test_gates_cannot_join_a_distributed_model(distribute):
    _wrapper = distribute(model := wan())
    with pytest.raises(RuntimeError, match=r"already under FSDP or DDP.*call enable_vsa first"):
        enable_vsa(model, gates="zeros")
    assert not gates_of(model)


@pytest.mark.usefixtures("_two_ranks")
def test_another_models_sharding_is_no_obstacle():
    _teacher, model = shard(wan()), wan()
    before = snapshot(model)
    enable_vsa(model, gates="zeros").disable()
    assert snapshot(model) == before


def half(rank):
    return {name: x[rank : rank + 1] for name, x in clip(batch=2).items()}


def tuned(with_lora):
    enable_vsa(model := wan(), 0.5, "zeros")
    if with_lora:
        model.add_adapter(lora(modules_to_save=["to_gate_compress"]))
    model.enable_gradient_checkpointing()
    return model


def one_rank(rank, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message=".*gates")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=120))
    for with_lora in (False, True):
        model, whole = shard(tuned(with_lora)), tuned(with_lora)
        train(model, half(rank))
        train(whole, clip(batch=2))
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if rank == 0:
            assert_close(state, whole.state_dict())
        if rank == 0 and not with_lora:
            model.save_config(folder)
            save_file(state, folder / "diffusion_pytorch_model.safetensors")

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    model, inputs = shard(tuned(False), mp_policy=policy), clip(dtype=torch.bfloat16)
    model.blocks[0].attn1.register_forward_pre_hook(
        lambda _, args: assert_close(args[3][0], wan().rope(inputs["hidden_states"])[0])
    )
    found = gradients(model, step(model, inputs))
    assert all(found[name].full_tensor().any() for name in gates_of(model))
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_fsdp_recipe_on_two_ranks_trains_as_one_process_does(tmp_path):
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | variables, check=True, timeout=300)
    train(whole := tuned(False), clip(batch=2))
    loaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path)
    enable_vsa(loaded, gates="auto")
    assert_close(step(loaded), step(whole))


if __name__ == "__main__":  # A process that has computed nothing can fork, so the ranks share its imports.
    diffusers.WanTransformer3DModel  # noqa: B018
    torch.multiprocessing.start_processes(one_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
