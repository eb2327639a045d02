"""The fast routes inside the models, in bf16."""

import pytest
import torch

from support.diffusion_models import COGVIDEOX, EVERYWHERE, FLUX, HUNYUAN, HUNYUAN_15, MODELS, WAN, counts, step, tiny
from support.routes import DEVICE
from tileway import RouteWarning
from tileway.integrations.diffusers import enable_attention
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS, against_plain, assert_accurate

pytestmark = pytest.mark.gpu
IN_BF16 = {"dtype": torch.bfloat16, "device": DEVICE}


@pytest.mark.parametrize(
    ("name", "head_dim"), [(WAN, 128), (HUNYUAN, 128), (HUNYUAN_15, 64), (COGVIDEOX, 64), (FLUX, 128)]
)
def test_a_step_in_both_precisions_and_with_sparsity(name, head_dim):
    (model, inputs), (dense, _) = (tiny(name, head_dim=head_dim, **IN_BF16) for _ in range(2))
    handle = enable_attention(model, measure=True, **EVERYWHERE)

    def plain(latents):
        cast = {key: x.to(latents.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        return step(torch.nn.Module.to(dense, latents.dtype), cast)

    latents = {"latents": inputs["hidden_states"]}
    assert_accurate(against_plain(lambda latents: step(model, inputs), plain, latents, backward=False))

    handle.precision = "int8"
    step(model, inputs)
    assert max(counts(handle, "error").values(), default=0) < INT8_ON_HARD_INPUTS
    handle.sparsity = 0.7
    for handle.precision in ("full", "int8"):
        assert step(model, inputs).isfinite().all()
    calls = len(MODELS[name].exact)
    assert [sum(counts(handle, column).values()) for column in ("tileway", "sparse")] == [4 * calls, 2 * calls]


def test_fp32_stays_with_the_host():
    model, inputs = tiny(head_dim=64, device=DEVICE)
    own = step(model, inputs)
    enable_attention(model, **EVERYWHERE)
    with pytest.warns(RouteWarning, match="no fast route takes torch.float32 with head size 64"):
        assert torch.equal(step(model, inputs), own)


def test_blocks_that_inductor_compiled_follow_the_handle():
    model, inputs = tiny(head_dim=64, **IN_BF16)
    handle = enable_attention(model, precision="int8", measure=True, **EVERYWHERE)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True)
    dense = step(model, inputs)
    assert max(counts(handle, "error").values(), default=0) < INT8_ON_HARD_INPUTS
    handle.sparsity = 0.7
    with torch.compiler.set_stance("fail_on_recompile"):
        sparse = step(model, inputs)
    torch.compiler.reset()
    assert sparse.isfinite().all()
    assert not torch.equal(sparse, dense)
    assert [list(counts(handle, column).values()) for column in ("tileway", "sparse", "host")] == [
        [2, 2],
        [1, 1],
        [2, 2],
    ]
