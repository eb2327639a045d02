"""examples/wan_vsa.py, on a pipeline of tiny random parts."""

import runpy
from pathlib import Path

import pytest
import torch

from support.wan import diffusers, random_gates, wan
from tileway.integrations.diffusers import enable_vsa

transformers = pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[3] / "examples/wan_vsa.py"


def tiny_pipeline():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, unk_token="<unk>"))
    text = transformers.UMT5Config(vocab_size=2, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    return diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1] * 4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=wan(in_channels=16, out_channels=16),
    )


@pytest.mark.slow
def test_the_example_writes_a_video_that_depends_on_the_sparsity(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pipe = tiny_pipeline()
    with pytest.raises(TypeError, match=r"got WanPipeline: pass the pipeline's \.transformer"):
        enable_vsa(pipe)
    enable_vsa(pipe.transformer, gates=random_gates())
    pipe.save_pretrained(tmp_path)

    main, videos = runpy.run_path(str(EXAMPLE))["main"], {x: tmp_path / f"{x}.gif" for x in ("0", "0.9")}
    for sparsity, video in videos.items():
        options = ["--size", "5", "32", "128", "--steps", "1", "--guidance", "1", "--sparsity", sparsity]
        main([str(tmp_path), "a raccoon", *options, "--output", str(video)])
    assert videos["0"].read_bytes() != videos["0.9"].read_bytes()
