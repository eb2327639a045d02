"""Tiny random Wan models of diffusers' real class, and what VSA should make of them."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import tileway

diffusers = pytest.importorskip("diffusers")

GRID = (5, 6, 7)  # 8 tiles, 7 of them ragged
WIDTH = 32


def wan(*, head_dim=WIDTH // 2, **config):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=head_dim, rope_max_seq_len=32, **sizes | config
    )


def clip(grid=GRID, *, batch=1, dtype=torch.float32, device="cpu"):
    """A forward's arguments."""
    generator, (frames, height, width) = torch.Generator().manual_seed(1), grid
    return {
        "hidden_states": torch.randn(batch, 4, frames, 2 * height, 2 * width, generator=generator).to(device, dtype),
        "timestep": torch.full((batch,), 500, device=device),
        "encoder_hidden_states": torch.randn(batch, 3, 8, generator=generator).to(device, dtype),
    }


def random_gates(layers=(0, 1), width=WIDTH):
    generator = torch.Generator().manual_seed(2)
    return {
        f"blocks.{layer}.to_gate_compress.{part}": torch.randn(shape, generator=generator) / width**0.5
        for layer in layers
        for part, shape in (("weight", (width, width)), ("bias", (width,)))
    }


def gates_of(model):
    return {name: x for name, x in model.named_parameters() if "to_gate_compress" in name}


def pipeline(transformer=None, **parts):
    """A real `WanPipeline` of tiny random parts."""
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, unk_token="<unk>"))
    text = transformers.UMT5Config(vocab_size=2, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    pipe = diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1] * 4, num_res_blocks=1),
        transformer=transformer,
        **{"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()} | parts,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, seed=0, **options):
    """The latents of a video of three tiles."""
    defaults = {"num_inference_steps": 3, "guidance_scale": 1.0, "generator": torch.Generator().manual_seed(seed)}
    size = {"num_frames": 5, "height": 32, "width": 192, "max_sequence_length": 4}
    return pipe("a raccoon", output_type="latent", **size, **defaults | options).frames


def step(model, inputs=None):
    return model(**inputs or clip(), return_dict=False)[0]


def gradients(model, *outputs):
    model.zero_grad()
    sum(out.float().square().sum() for out in outputs).backward()
    return {name: x.grad for name, x in model.named_parameters()}


def snapshot(model):
    """All that enabling changes, in a form that compares."""
    modules = {name: (each, dict(each._forward_hooks), set(vars(each))) for name, each in model.named_modules()}
    values = {name: x.tolist() for name, x in model.state_dict().items()}
    return modules, model.attn_processors, values, model.to_json_string()


def expected(dense, inputs, sparsities, gates=None, tile=(4, 4, 4)):
    """The step of an untouched model, with `tileway.vsa` given the q, k and v that diffusers makes for its SDPA."""
    grid = [size // patch for size, patch in zip(inputs["hidden_states"].shape[2:], (1, 2, 2), strict=True)]
    entered = []

    class Substitute(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not F.scaled_dot_product_attention or not entered:
                return function(*args, **kwargs or {})
            q, k, v = (kwargs[name].transpose(1, 2) for name in ("query", "key", "value"))
            layer, x = entered.pop()
            weight, bias = ((gates or {}).get(f"blocks.{layer}.to_gate_compress.{part}") for part in ("weight", "bias"))
            gate = 0.0 if weight is None else F.linear(x, weight.to(x), bias.to(x)).view(q.shape)
            return tileway.vsa(q, k, v, grid=grid, sparsity=sparsities[layer], gate=gate, tile=tile).transpose(1, 2)

    hooks = [
        block.attn1.register_forward_pre_hook(lambda _, args, layer=layer: entered.append((layer, args[0])))
        for layer, block in enumerate(dense.blocks)
    ]
    with Substitute():
        out = step(dense, inputs)
    for hook in hooks:
        hook.remove()
    return out
