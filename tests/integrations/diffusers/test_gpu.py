"""The fast routes inside the model, in bf16 with heads of 128."""

import pytest
import torch

from support.routes import DEVICE
from support.wan import clip, expected, random_gates, step, wan
from tileway.integrations.diffusers import enable_vsa
from tileway.measure.accuracy import against_plain, assert_accurate

pytestmark = pytest.mark.gpu


def judged(model, sparsity, gates):
    """By the accuracy rule, for the step and its gradient in the latents."""

    def arguments(latents):
        return clip(dtype=latents.dtype, device=DEVICE) | {"hidden_states": latents}

    def plain(latents):
        dense = wan(head_dim=128).bfloat16().to(DEVICE, latents.dtype)
        return expected(dense, arguments(latents), (sparsity, sparsity), gates)

    inputs = {"latents": clip(dtype=torch.bfloat16, device=DEVICE)["hidden_states"]}
    return against_plain(lambda latents: step(model, arguments(latents)), plain, inputs)


def test_a_step_with_gates_and_checkpointing():
    model, gates = wan(head_dim=128), random_gates(width=256)
    enable_vsa(model, 0, gates)  # Any other choice of tiles could differ between bf16 and float64.
    model.to(DEVICE, torch.bfloat16).enable_gradient_checkpointing()
    assert_accurate(judged(model, 0, gates))


@torch.no_grad()
def test_a_sparse_step_offloaded_on_a_stream_gives_the_same_bits():
    inputs = clip(dtype=torch.bfloat16, device=DEVICE)
    resident, offloaded = wan(head_dim=128).to(DEVICE, torch.bfloat16), wan(head_dim=128).bfloat16()
    dense = step(resident, inputs)
    for model in (resident, offloaded):
        model.fuse_qkv_projections()
        enable_vsa(model, 0.5, random_gates(width=256))
    offloaded.enable_group_offload(DEVICE, num_blocks_per_group=1, use_stream=True)
    out = step(resident, inputs)
    assert not torch.allclose(out, dense)
    assert torch.equal(step(offloaded, inputs), out)
