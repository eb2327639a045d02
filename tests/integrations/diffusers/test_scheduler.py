"""`FastWanScheduler`: its arithmetic, its noise, and its place in Wan's pipelines."""

import pytest
import torch
from torch.testing import assert_close

from support.wan import diffusers, generate, pipeline, wan
from tileway.integrations.diffusers import FastWanScheduler

# FastVideo takes the nearest level of a flow schedule with shift 8: those of 1, 0.28 and 0.12.
SIGMAS = 1.0, 28 / 37, 12 / 23


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def fast_pipeline(**parts):
    return pipeline(wan(in_channels=16, out_channels=16), scheduler=FastWanScheduler(), **parts)


def test_a_step_predicts_the_clean_sample_and_adds_fresh_noise():
    scheduler, ours, theirs = FastWanScheduler(), seeded(1), seeded(1)
    assert scheduler.timesteps.tolist() == [1000, 757, 522]
    assert_close(scheduler.sigmas, torch.tensor([*SIGMAS, 0]))
    sample, *flows = torch.randn(4, 2, 4, 3, 2, 2, generator=seeded(0))
    for timestep, flow, now, then in zip(scheduler.timesteps, flows, SIGMAS, [*SIGMAS[1:], 0], strict=True):
        truth = (1 - then) * (sample - now * flow) + then * torch.randn(sample.shape, generator=theirs)
        sample = scheduler.step(flow, timestep, sample, ours).prev_sample
        assert_close(sample, truth)


def test_the_noise_is_new_at_each_step_and_is_not_the_first_latents():
    scheduler, first = FastWanScheduler(), torch.randn(2, 4096, generator=seeded(0))
    second = scheduler.step(first, 1000, first).prev_sample / SIGMAS[1]  # These flows make the clean sample 0.
    third = scheduler.step(second / SIGMAS[1], 757, second).prev_sample / SIGMAS[2]
    assert_close(torch.cat([first, second, third]).cov(), torch.eye(6), rtol=0, atol=0.1)


def test_the_pipelines_generator_decides_the_video_whatever_its_batch():
    pipe, state = fast_pipeline(), torch.get_rng_state()
    first, other, again = (generate(pipe, seed) for seed in (0, 1, 0))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(generate(pipe, generator=[seeded(1), seeded(0)], num_videos_per_prompt=2), torch.cat([other, first]))


def test_wan_2_2s_transformers_share_the_steps():
    pipe, seen = fast_pipeline(transformer_2=wan(in_channels=16, out_channels=16), boundary_ratio=0.875), []
    for name in ("transformer", "transformer_2"):
        getattr(pipe, name).condition_embedder.register_forward_pre_hook(
            lambda _, args, name=name: seen.append((name, args[0].item()))
        )
    generate(pipe)
    assert seen == [("transformer", 1000), ("transformer_2", 757), ("transformer_2", 522)]


def test_video_to_video_starts_at_a_later_step():
    parts = fast_pipeline().components
    pipe = diffusers.WanVideoToVideoPipeline(**{name: x for name, x in parts.items() if name != "transformer_2"})
    options = {"height": 16, "width": 16, "num_inference_steps": 3, "guidance_scale": 1.0}
    video, options = torch.full((1, 1, 3, 16, 16), 0.5), options | {"strength": 0.7, "output_type": "latent"}
    first, again = (
        pipe(video, prompt_embeds=torch.ones(1, 4, 8), generator=seeded(0), **options).frames for _ in range(2)
    )
    assert (pipe.num_timesteps, torch.equal(first, again)) == (2, True)
    noised = pipe.scheduler.add_noise(torch.zeros(2, 1), torch.ones(2, 1), torch.tensor([757, 522]))
    assert_close(noised.flatten(), torch.tensor(SIGMAS[1:]))


def test_it_is_saved_and_loaded_and_takes_nothing_from_another_schedulers_config(tmp_path):
    FastWanScheduler([1000, 500]).save_pretrained(tmp_path)
    assert FastWanScheduler.from_pretrained(tmp_path).timesteps.tolist() == [1000, 500]
    other = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    assert_close(FastWanScheduler.from_config(other.config).sigmas, torch.tensor([*SIGMAS, 0]))


def test_a_pipeline_is_saved_and_loaded_with_it(tmp_path):
    (pipe := fast_pipeline()).save_pretrained(tmp_path)
    assert torch.equal(generate(diffusers.WanPipeline.from_pretrained(tmp_path)), generate(pipe))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FastWanScheduler().set_timesteps(50), "num_inference_steps=3, guidance_scale=1.0"),
        (lambda: FastWanScheduler().step(torch.ones(1), 500, torch.ones(1)), "timestep must be one of"),
        (lambda: FastWanScheduler([]), "must fall"),
        (lambda: FastWanScheduler([500, 500]), "must fall"),
        (lambda: FastWanScheduler([1001]), "from at most 1000"),
        (lambda: FastWanScheduler(num_train_timesteps=500), "must be 1000"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
