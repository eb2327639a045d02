"""diffusers' other features give the same result whether they come before `enable_attention` or after it."""

import pytest
import torch
from torch.testing import assert_close

from support.diffusion_models import COGVIDEOX, EVERYWHERE, counts, diffusers, spy, step, tiny
from tileway.integrations.diffusers import enable_attention

pytestmark = pytest.mark.filterwarnings("error::tileway.RouteWarning")
CPU = torch.device("cpu")
SELF_ATTENTION = {"blocks.0.attn1": 1, "blocks.1.attn1": 1}


def lora(model):
    import peft

    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


def whole_offload(model):
    import accelerate

    accelerate.cpu_offload_with_hook(model, CPU)


def sequential_offload(model):
    import accelerate

    accelerate.cpu_offload(model, CPU)


def group_offload(model):
    model.enable_group_offload(CPU, offload_type="leaf_level")


def fp8_weights(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def gguf_weights(model):
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind = gguf.GGMLQuantizationType.Q8_0
    for block in model.blocks:
        dense, block.attn1.to_q = block.attn1.to_q, GGUFLinear(32, 32, compute_dtype=torch.float32)
        packed = torch.from_numpy(gguf.quants.quantize(dense.weight.detach().numpy(), kind))
        block.attn1.to_q.weight = GGUFParameter(packed, quant_type=kind)


def fused_projections(model):
    model.fuse_qkv_projections()


def new_processors(model):
    model.set_attn_processor(type(model.blocks[0].attn1.processor)())


def math_backend(model):
    for block in model.blocks:
        block.attn1.set_attention_backend("_native_math")


FEATURES = [
    *(lora, whole_offload, sequential_offload, group_offload),
    *(fp8_weights, gguf_weights, fused_projections, new_processors, math_backend),
]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_works_in_either_order_and_outlives_disable(feature, is_first):
    (model, inputs), (alone, _) = tiny(), tiny()
    feature(alone)
    if is_first:
        feature(model)
    handle = enable_attention(model, **EVERYWHERE)
    if not is_first:
        feature(model)
    own = step(alone, inputs)
    assert_close(step(model, inputs), own)
    assert counts(handle) == SELF_ATTENTION
    handle.disable()
    assert torch.equal(step(model, inputs), own)


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_autocast_gives_tileway_the_dtype_that_sdpa_would_get(monkeypatch):
    model, inputs = tiny()
    seen = spy(monkeypatch)
    enable_attention(model, measure=True, **EVERYWHERE)
    with torch.autocast("cpu", torch.bfloat16):
        step(model, inputs)
    assert {call[name].dtype for call in seen for name in "qkv"} == {torch.bfloat16}


def test_a_cache_that_skips_blocks_skips_their_calls():
    model, inputs = tiny()
    handle = enable_attention(model, sparsity=0.5, **EVERYWHERE)
    first = step(model, inputs)
    handle.reset()
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
    with model.cache_context("cond"):
        for _ in range(3):
            assert_close(step(model, inputs), first)
    assert counts(handle) == {"blocks.0.attn1": 3, "blocks.1.attn1": 1}


def test_a_cache_of_attention_may_come_first_and_go_first():
    model, inputs = tiny(COGVIDEOX, num_layers=1)
    every_other = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: 500}
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(**every_other))
    handle = enable_attention(model, sparsity=0.5, **EVERYWHERE)
    with model.cache_context("cond"):
        assert torch.equal(step(model, inputs), step(model, inputs))
    model.disable_cache()
    step(model, inputs)
    (row,) = handle.report()
    assert (row["sparse"], row["host"]) == (2, 1)
