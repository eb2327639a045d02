"""A sample of transformers' causal models against eager attention. `make transformers-models` compares them all."""

from unittest.mock import patch

import pytest

import tileway

pytest.importorskip("transformers")

from support import causal_models, every_causal_model

SAMPLE = {
    "qwen3": "matches",
    "gpt2": "matches",  # learned positions
    "deepseek_v3": "matches",  # values narrower than keys
    "gemma4_text": "matches",  # tests for the name "sdpa"
    "gpt_neo": "matches without decode_attention",  # picks its attention class by name
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_model_agrees_with_eager_attention_in_every_run(kind):
    assert causal_models.compare(kind) == (SAMPLE[kind], {})


def test_a_model_that_chooses_its_keys_is_refused_by_name():
    assert causal_models.compare("deepseek_v32") == ("refused", {"prefill": "DeepseekV32Attention passes `indices`"})


def test_the_sweep_fails_on_a_wrong_scale_and_on_a_model_that_it_cannot_build(capsys):
    def wrong(*args, scale, **options):
        return right(*args, scale=scale * 1.01, **options)

    right, runs = tileway.decode_attention, {"steps": causal_models.RUNS["steps"]}
    with patch.object(tileway, "decode_attention", wrong), patch.dict(causal_models.RUNS, runs, clear=True):
        assert every_causal_model.report(["qwen3", "no_such_kind"]) == 1
    assert "2 FAILED" in capsys.readouterr().out
