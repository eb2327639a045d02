"""A trained model says the same under `attn_implementation="tileway"` as under eager attention."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

import tileway

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived", "1, 2,"]
NEW_TOKENS = 12


def skip_unless_reachable():
    """Without a network the client retries for minutes, so it is tried once, in a process that can be stopped."""
    probe = f"import huggingface_hub as hub; hub.get_hf_file_metadata(hub.hf_hub_url({MODEL!r}, 'config.json'))"
    try:
        subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, timeout=20, check=True)
    except subprocess.TimeoutExpired:
        pytest.skip(f"cannot reach {MODEL}: the Hugging Face Hub did not answer")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot reach {MODEL}: {error.stderr.splitlines()[-1]}")


@pytest.mark.slow
def test_a_left_padded_batch_generates_the_same_greedy_tokens():
    skip_unless_reachable()
    tileway.integrations.transformers.register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="tileway")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    with patch.object(tileway, "decode_attention", wraps=tileway.decode_attention) as decode:
        ours = model.generate(**inputs, **options)
        model.set_attn_implementation("eager")
        eager = model.generate(**inputs, **options)

    assert torch.equal(ours, eager)
    assert "Paris" in tokenizer.decode(ours[0])
    assert decode.call_count == model.config.num_hidden_layers * (NEW_TOKENS - 1)
    lengths = decode.call_args.kwargs["lengths"]
    assert lengths.tolist() == (inputs["attention_mask"].sum(1) + NEW_TOKENS - 1).tolist()
    assert lengths.min() < lengths.max()
