"""Every class gives its own result, and its text is found."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from support.diffusion_models import (
    EVERYWHERE,
    HUNYUAN,
    HUNYUAN_15,
    MOCHI,
    MODELS,
    TEXT,
    VIDEO,
    WORDS,
    counts,
    diffusers,
    spy,
    state_of,
    step,
    tiny,
)
from tileway.integrations.diffusers import enable_attention

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # Mochi asks for one in fp32.


@pytest.mark.parametrize("name", MODELS)
def test_a_class_gives_its_own_result_finds_its_text_and_is_restored(name, monkeypatch):
    model, inputs = tiny(name)
    own, before, seen = step(model, inputs), state_of(model), spy(monkeypatch)
    handle = enable_attention(model, **EVERYWHERE)
    torch.testing.assert_close(step(model, inputs), own)
    assert sum(counts(handle).values()) == len(seen) == len(MODELS[name].exact)
    reasons = {reason for row in handle.report() for reason in row["reasons"]}
    assert reasons <= {"cross-attention", "fewer tokens than min_tokens"}

    seen.clear()
    handle.sparsity = 0.7
    sparse = step(model, inputs)
    assert [(call["prefix"], call["suffix"]) for call in seen] == MODELS[name].exact
    assert {call["sparsity"] for call in seen} == {0.7}
    assert sparse.isfinite().all()
    assert not torch.equal(sparse, own)

    handle.disable()
    assert state_of(model) == before
    assert torch.equal(step(model, inputs), own)


@pytest.mark.parametrize("name", [name for name, each in MODELS.items() if any(each.exact[0]) and "SD3" not in name])
def test_the_exact_tokens_are_those_that_hold_the_prompt(name, monkeypatch):
    """In the first layer, only the text's values depend on the prompt, unless it also modulates the video."""
    model, inputs = tiny(name)
    enable_attention(model, sparsity=0.7, **EVERYWHERE)
    seen, prompt = spy(monkeypatch), inputs["encoder_hidden_states"].clone()
    step(model, inputs)
    first = seen[0]
    seen.clear()
    prompt[:, [0, 1]] = prompt[:, [1, 0]]  # This leaves a pooled prompt as it is.
    step(model, inputs | {"encoder_hidden_states": prompt})
    moved = (seen[0]["v"] - first["v"])[0].abs().amax((1, 2)) > 1e-3
    assert moved.any()
    assert not moved[first["prefix"] : len(moved) - first["suffix"]].any()


@pytest.mark.parametrize("name", [HUNYUAN, HUNYUAN_15])
def test_padding_becomes_a_key_mask(name, monkeypatch):
    model, inputs = tiny(name)
    seen = spy(monkeypatch)
    enable_attention(model, **EVERYWHERE)
    step(model, inputs)
    words = {HUNYUAN: [WORDS, TEXT], HUNYUAN_15: [2 * WORDS, TEXT + 5]}[name]
    assert (seen[0]["key_mask"].sum(1) - VIDEO).tolist() == words
    assert seen[0]["key_mask"].untyped_storage().nbytes() == seen[0]["key_mask"].numel()  # It was never square.


def test_a_square_mask_that_is_kept_flat_does_not_change_a_call_that_stays_with_the_host():
    model, inputs = tiny(HUNYUAN_15)
    own = model(**inputs).sample
    enable_attention(model, **EVERYWHERE)
    with pytest.warns(UserWarning, match="gradients"):
        torch.testing.assert_close(model(**inputs).sample, own)


def test_an_empty_prompt_is_no_cross_attention():
    model, inputs = tiny(MOCHI)
    inputs["encoder_attention_mask"][0] = False
    own = step(model, inputs)
    handle = enable_attention(model, **EVERYWHERE)
    torch.testing.assert_close(step(model, inputs), own)
    assert list(counts(handle).values()) == [2, 2]


def test_q_k_and_v_are_read_in_place(monkeypatch):
    model, inputs = tiny()
    given = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                given.append([kwargs[name] for name in ("query", "key", "value")])
            return func(*args, **kwargs or {})

    processor = model.blocks[0].attn1.processor

    def watched(*args, **kwargs):
        with Watch():
            return processor(*args, **kwargs)

    model.blocks[0].attn1.set_processor(watched)
    seen = spy(monkeypatch)
    enable_attention(model, sparsity=0.5, **EVERYWHERE)
    step(model, inputs)
    assert [x.data_ptr() for x in given[0]] == [seen[0][name].data_ptr() for name in "qkv"]


@pytest.mark.parametrize(
    ("name", "dense_layers", "sparse"),
    [
        ("WanTransformer3DModel", (0,), ["blocks.1.attn1"]),
        ("WanVACETransformer3DModel", (-1,), ["blocks.0.attn1", "vace_blocks.0.attn1"]),
        (HUNYUAN, (-1,), ["transformer_blocks.0.attn"]),
        ("MiniMaxH3Transformer3DModel", iter([0]), ["transformer_blocks.1.attn"]),
    ],
)
def test_dense_layers_count_the_main_blocks_in_order(name, dense_layers, sparse):
    model, inputs = tiny(name)
    handle = enable_attention(model, sparsity=0.5, dense_layers=dense_layers, min_tokens=64)
    step(model, inputs)
    assert list(counts(handle, "sparse")) == sparse


def test_blocks_of_the_text_alone_have_no_index():
    with torch.device("meta"):
        model = diffusers.Kandinsky5Transformer3DModel(num_text_blocks=1, num_visual_blocks=2)
    with pytest.raises(ValueError, match="has 2 blocks"):
        enable_attention(model, dense_layers=(2,))


@pytest.mark.parametrize("prompt", [TEXT, VIDEO, VIDEO + 1])
def test_cross_attention_stays_with_the_host_whatever_min_tokens_is(prompt):
    model, inputs = tiny()
    handle = enable_attention(model, precision="int8", min_tokens=0)
    step(model, inputs | {"encoder_hidden_states": torch.randn(2, prompt, 8)})
    assert counts(handle, "reasons") == {f"blocks.{block}.attn2": {"cross-attention": 1} for block in (0, 1)}
