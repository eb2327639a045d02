"""Real pipelines: their steps, their two transformers, and the parts that stay as they are."""

import copy

import pytest
import torch

from support import wan
from support.diffusion_models import COGVIDEOX, EVERYWHERE, counts, diffusers, spy, state_of, step, tiny
from tileway import RouteWarning
from tileway.integrations.diffusers import attention_handle, enable_attention

pytestmark = pytest.mark.filterwarnings("error::tileway.RouteWarning")
SPARSE = {"sparsity": 0.5, "dense_until": 0.4, **EVERYWHERE}
LATENT = {"in_channels": 16, "out_channels": 16, "num_layers": 1}


def transformer():
    return tiny(**LATENT)[0]


def generate(pipe, **options):
    """Latents of 192 tokens."""
    defaults = {"num_inference_steps": 5, "guidance_scale": 1.0, "num_frames": 9, "height": 128, "width": 128}
    prompts = dict.fromkeys(("prompt_embeds", "negative_prompt_embeds"), torch.ones(1, 4, 8))
    generator = torch.Generator().manual_seed(0)
    return pipe(**prompts, output_type="latent", generator=generator, **defaults | options).frames


def sparse_calls(seen):
    """A letter for each call since the last look: s if it was sparse, and d if it was dense."""
    letters = "".join("s" if call["sparsity"] else "d" for call in seen)
    seen.clear()
    return letters


def test_every_video_starts_dense_whatever_came_before(monkeypatch):
    pipe, seen = wan.pipeline(transformer()), spy(monkeypatch)
    enable_attention(pipe, **SPARSE)
    first = generate(pipe)
    assert sparse_calls(seen) == "ddsss"

    def interrupt(_, index, *__):
        if index == 3:
            raise KeyboardInterrupt
        return {}

    with pytest.raises(KeyboardInterrupt):
        generate(pipe, callback_on_step_end=interrupt)
    assert sparse_calls(seen) == "ddss"
    assert torch.equal(generate(pipe), first)
    assert sparse_calls(seen) == "ddsss"

    generate(pipe, guidance_scale=5.0)
    assert sparse_calls(seen) == "dd" * 2 + "ss" * 3
    pipe.scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    generate(pipe, num_inference_steps=10)
    assert sparse_calls(seen) == "d" * 4 + "s" * 6


def test_a_shortened_schedule_counts_the_steps_that_it_takes(monkeypatch):
    """Its scheduler has no step index."""
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    model, inputs = tiny(COGVIDEOX, num_layers=1)
    pipe = diffusers.CogVideoXVideoToVideoPipeline(None, None, vae, model, diffusers.CogVideoXDDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    seen = spy(monkeypatch)
    enable_attention(pipe, **SPARSE)
    given = {"prompt_embeds": inputs["encoder_hidden_states"][:1], "latents": inputs["hidden_states"][:1]}
    pipe(**given, height=128, width=128, num_inference_steps=10, strength=0.5, guidance_scale=1, output_type="latent")
    assert sparse_calls(seen) == "ddsss"


def test_a_loop_over_the_bar_itself_counts_too(monkeypatch):
    pipe, seen, inputs = wan.pipeline(tiny(num_layers=1)[0]), spy(monkeypatch), tiny()[1]
    enable_attention(pipe, **SPARSE)
    for stop in (3, 5):
        for index in pipe.progress_bar(range(5)):
            if index == stop:
                break
            step(pipe.transformer, inputs)
    assert sparse_calls(seen) == "dds" + "ddsss"


def test_a_modular_pipeline_has_steps(monkeypatch):
    from diffusers.modular_pipelines.wan.modular_blocks_wan import WanCoreDenoiseStep

    pipe, seen = WanCoreDenoiseStep().init_pipeline(), spy(monkeypatch)
    with pytest.raises(TypeError, match="no transformer: load it"):
        enable_attention(pipe)
    scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    pipe.update_components(transformer=transformer(), scheduler=scheduler)
    handle = enable_attention(pipe, **SPARSE)
    prompts = dict.fromkeys(("prompt_embeds", "negative_prompt_embeds"), torch.ones(1, 4, 8))
    for _ in range(2):
        pipe(**prompts, num_frames=9, height=128, width=128, num_inference_steps=5)
        assert sparse_calls(seen) == "dd" * 2 + "ss" * 3
    handle.disable()
    assert "progress_bar" not in vars(pipe.blocks.sub_blocks["denoise"])


def test_two_transformers_share_the_steps_and_the_report_and_nothing_else_is_touched():
    pipe = wan.pipeline(transformer(), transformer_2=transformer(), boundary_ratio=0.3)
    parts = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    own, attributes = generate(pipe), set(vars(pipe))
    before = {name: state_of(part) for name, part in parts.items()}
    handle = enable_attention(pipe, **SPARSE)
    assert {name for name, part in parts.items() if state_of(part) == before[name]} == {"text_encoder", "vae"}
    generate(pipe)
    assert counts(handle) == {"transformer.blocks.0.attn1": 3, "transformer_2.blocks.0.attn1": 2}
    assert counts(handle, "sparse") == {"transformer.blocks.0.attn1": 1, "transformer_2.blocks.0.attn1": 2}
    handle.disable()
    assert ({name: state_of(part) for name, part in parts.items()}, set(vars(pipe))) == (before, attributes)
    assert torch.equal(generate(pipe), own)


def test_a_second_transformer_that_is_refused_leaves_the_first_as_it_was():
    pipe = wan.pipeline(tiny()[0], transformer_2=transformer(), boundary_ratio=0.5)
    with pytest.raises(ValueError, match="dense_layers"):
        enable_attention(pipe, dense_layers=(1,))
    assert attention_handle(pipe) is None
    enable_attention(pipe.transformer), enable_attention(pipe.transformer_2)
    with pytest.raises(ValueError, match="one by one"):
        attention_handle(pipe)


def test_a_copy_of_a_pipeline_has_its_own_steps(monkeypatch):
    pipe, seen = wan.pipeline(transformer()), spy(monkeypatch)
    handle = enable_attention(pipe, **SPARSE)
    twin = copy.deepcopy(pipe)
    handle.disable()
    generate(twin)
    assert sparse_calls(seen) == "ddsss"


def test_a_bare_transformer_has_no_steps(monkeypatch):
    pipe, seen = wan.pipeline(transformer()), spy(monkeypatch)
    enable_attention(pipe.transformer, **SPARSE)
    generate(pipe)
    assert sparse_calls(seen) == "sssss"


def test_another_pipeline_around_the_same_model_is_told_that_it_has_no_steps():
    pipe = wan.pipeline(transformer())
    enable_attention(pipe, **SPARSE)
    with pytest.warns(RouteWarning, match="dense_until does not hold") as said:
        generate(wan.pipeline(pipe.transformer))
    assert len(said) == 1


def test_the_first_run_that_never_reaches_tileway_says_why():
    pipe = wan.pipeline(transformer())
    enable_attention(pipe, **SPARSE)
    generate(pipe)
    with pytest.warns(RouteWarning, match=r"min_tokens \(5\)") as said:
        generate(pipe, height=32), generate(pipe, height=32)
    assert len(said) == 1


def test_a_transformer_that_was_replaced_is_noticed():
    pipe = wan.pipeline(transformer())
    enable_attention(pipe, **SPARSE)
    pipe.transformer = transformer()
    with pytest.warns(RouteWarning, match="replaced"):
        generate(pipe)
