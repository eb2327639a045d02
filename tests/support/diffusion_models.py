"""Tiny random transformers of diffusers' real classes, each with a forward's arguments and the place of its text."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from tileway.integrations.takeover import calls

diffusers = pytest.importorskip("diffusers")

FRAMES, SIDE = 3, 8
VIDEO = FRAMES * SIDE * SIDE  # three blocks of keys
TEXT, WORDS = 6, 4  # the prompt's length, and how much of it is no padding in the first sample
AUDIO, KEYFRAME = 5, 7
BATCH = 2
EVERYWHERE = {"dense_layers": (), "min_tokens": 64}


class Tiny(NamedTuple):
    """`exact` lists the prefix and suffix of each call that tileway should get in one forward."""

    config: Callable[[int], dict]
    inputs: Callable[[], dict]
    exact: list[tuple[int, int]]


def _rope(dim):
    return dim // 2, dim // 4, dim // 4


def _padding(length=TEXT):
    return (torch.arange(length) < torch.tensor([[WORDS], [length]])).long()


def _video(**more):
    return {
        "hidden_states": torch.randn(BATCH, 4, FRAMES, 2 * SIDE, 2 * SIDE),
        "timestep": torch.full((BATCH,), 500),
        "encoder_hidden_states": torch.randn(BATCH, TEXT, 8),
    } | more


def _wan(_):
    return {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 32}


def _hunyuan(dim):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "patch_size": 2, "mlp_ratio": 1.0}
    return sizes | {"num_refiner_layers": 1, "rope_axes_dim": _rope(dim)}


def _packed():
    """Text, a keyframe, audio and the video, in the order of MiniMax-H3's pipeline."""
    text, keyframe, audio, video = torch.arange(TEXT + KEYFRAME + AUDIO + VIDEO).split([TEXT, KEYFRAME, AUDIO, VIDEO])
    tags = torch.tensor([1] * TEXT + [0] * KEYFRAME + [2] * AUDIO + [0] * VIDEO)
    return _video(
        hidden_states=torch.randn(BATCH, KEYFRAME + VIDEO, 16),
        audio_hidden_states=torch.randn(BATCH, AUDIO, 4),
        timestep=torch.tensor([0.5]),
        timestep_indices=torch.zeros_like(tags),
        token_tags=tags,
        position_ids=torch.randint(SIDE, (len(tags), 3)),
        video_indices=torch.cat([keyframe, video]),
        audio_indices=audio,
        text_indices=text,
    )


MODELS = {
    "WanTransformer3DModel": Tiny(_wan, _video, [(0, 0)] * 2),
    "WanVACETransformer3DModel": Tiny(
        lambda dim: _wan(dim) | {"vace_layers": [0], "vace_in_channels": 4},
        lambda: _video(control_hidden_states=_video()["hidden_states"]),
        [(0, 0)] * 3,
    ),
    "HunyuanVideoTransformer3DModel": Tiny(
        lambda dim: _hunyuan(dim) | {"num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": 8},
        lambda: _video(
            encoder_attention_mask=_padding(), pooled_projections=torch.randn(BATCH, 8), guidance=torch.ones(BATCH)
        ),
        [(0, TEXT)] * 2,
    ),
    "HunyuanVideo15Transformer3DModel": Tiny(
        lambda dim: _hunyuan(dim) | {"text_embed_2_dim": 8, "image_embed_dim": 8},
        lambda: _video(
            timestep=torch.full((BATCH,), 500.0),
            encoder_attention_mask=_padding(),
            encoder_hidden_states_2=torch.randn(BATCH, 5, 8),
            encoder_attention_mask_2=_padding(5),
            image_embeds=torch.zeros(BATCH, 2, 8),
        ),
        [(0, TEXT + 5 + 2)] * 2,
    ),
    "CogVideoXTransformer3DModel": Tiny(
        lambda _: (
            {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8}
            | {"sample_width": 2 * SIDE, "sample_height": 2 * SIDE, "sample_frames": 9, "max_text_seq_length": TEXT}
        ),
        lambda: _video(hidden_states=torch.randn(BATCH, FRAMES, 4, 2 * SIDE, 2 * SIDE)),
        [(TEXT, 0)] * 2,
    ),
    "MochiTransformer3DModel": Tiny(  # It drops the padding, and attends one sample at a time.
        lambda _: {"in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 8, "time_embed_dim": 8},
        lambda: _video(encoder_attention_mask=_padding().bool()),
        [(0, WORDS), (0, TEXT)] * 2,
    ),
    "LTXVideoTransformer3DModel": Tiny(
        lambda dim: {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 2 * dim, "caption_channels": 8},
        lambda: _video(
            hidden_states=torch.randn(BATCH, VIDEO, 4),
            encoder_attention_mask=_padding(),
            num_frames=FRAMES,
            height=SIDE,
            width=SIDE,
        ),
        [(0, 0)] * 2,
    ),
    "CosmosTransformer3DModel": Tiny(
        lambda _: (
            {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "adaln_lora_dim": 4}
            | {"max_size": (4, 32, 32), "concat_padding_mask": False}
        ),
        lambda: _video(attention_mask=_padding().bool()),
        [(0, 0)] * 2,
    ),
    "MiniMaxH3Transformer3DModel": Tiny(
        lambda _: (
            {"hidden_size": 16, "num_refiner_layers": 1, "ffn_dim": 16, "in_channels": 4, "audio_in_channels": 4}
            | {"text_dim": 8, "freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8, "rope_freq_dim": 2}
        ),
        _packed,
        [(TEXT + KEYFRAME + AUDIO, 0)] * 2,
    ),
    "FluxTransformer2DModel": Tiny(
        lambda dim: (
            {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": _rope(dim)}
            | {"joint_attention_dim": 8, "pooled_projection_dim": 8}
        ),
        lambda: _video(
            hidden_states=torch.randn(BATCH, VIDEO, 4),
            timestep=torch.full((BATCH,), 0.5),
            pooled_projections=torch.randn(BATCH, 8),
            img_ids=torch.randint(SIDE, (VIDEO, 3)),
            txt_ids=torch.zeros(TEXT, 3),
        ),
        [(TEXT, 0)] * 2,
    ),
    "SD3Transformer2DModel": Tiny(  # This one is in no table of tileway's.
        lambda dim: (
            {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
            | {"caption_projection_dim": 2 * dim, "pos_embed_max_size": 32}
        ),
        lambda: _video(
            hidden_states=torch.randn(BATCH, 4, 2 * FRAMES * SIDE, 2 * SIDE), pooled_projections=torch.randn(BATCH, 8)
        ),
        [(TEXT, TEXT)] * 2,
    ),
}
WAN, _, HUNYUAN, HUNYUAN_15, COGVIDEOX, MOCHI, _, _, MINIMAX, FLUX, _ = MODELS


def tiny(name=WAN, *, head_dim=16, dtype=torch.float32, device="cpu", **config):
    """A model and the arguments of its forward."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": head_dim, "num_layers": 2}
    model = getattr(diffusers, name)(**sizes | MODELS[name].config(head_dim) | config).eval()
    inputs = {
        key: x.to(device, dtype if x.is_floating_point() else x.dtype) if isinstance(x, torch.Tensor) else x
        for key, x in MODELS[name].inputs().items()
    }
    return torch.nn.Module.to(model, device, dtype), inputs


@torch.no_grad()
def step(model, inputs):
    return model(**inputs, return_dict=False)[0]


def spy(monkeypatch):
    """A list that gains the arguments of each call that reaches `tileway.attention`."""
    seen, attention = [], calls.attention

    def recorded(q, k, v, **options):
        seen.append({"q": q, "k": k, "v": v} | options)
        return attention(q, k, v, **options)

    monkeypatch.setattr(calls, "attention", recorded)
    return seen


def counts(handle, column="tileway"):
    """A column of the report, without its zeros."""
    return {row["layer"]: row[column] for row in handle.report() if row[column]}


def state_of(model):
    """All that enabling could change, in a form that compares."""
    return {
        name: (type(each), {key: list(x) if isinstance(x, dict) else None for key, x in vars(each).items()})
        for name, each in model.named_modules()
    }
