"""examples/wan_vsa.py, on pipelines of tiny random parts."""

import re
import runpy

import pytest
import torch

from support.files import ROOT
from support.wan import pipeline, random_gates, wan
from tileway.integrations.diffusers import enable_vsa

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the video that the example makes of the pipeline in `tmp_path`, and what it prints."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main, video = runpy.run_path(str(ROOT / "examples/wan_vsa.py"))["main"], tmp_path / "video.gif"

    def run(options):
        main([str(tmp_path), "a raccoon", "--size", "1", "32", "128", "--output", str(video), *options.split()])
        return video.read_bytes(), capsys.readouterr().out

    return run


def test_a_fastwan_checkpoint_gets_its_gates_its_sparsity_and_its_steps(run, tmp_path):
    pipe = pipeline(wan(in_channels=16, out_channels=16))
    enable_vsa(pipe, 0.9, random_gates())
    pipe.save_pretrained(tmp_path)
    index = tmp_path / "model_index.json"
    index.write_text(index.read_text().replace("WanPipeline", "WanDMDPipeline"))

    sparse, printed = run("")
    assert "3 steps of FastWanScheduler at guidance 1.0\nVsaHandle(sparsity=0.9, precision='full')" in printed
    assert run("--sparsity 0")[0] != sparse
    assert "1 steps of FlowMatchEulerDiscreteScheduler at guidance 5.0" in run("--steps 1")[1]


def test_an_ordinary_checkpoint_runs_on_tileways_attention(run, tmp_path):
    pipeline(wan(in_channels=16, out_channels=16)).save_pretrained(tmp_path)
    video, printed = run("--steps 2 --guidance 1 --precision int8 --sparsity 0.5 --min-tokens 16 --measure")
    assert video.startswith(b"GIF")
    assert "precision='int8', sparsity=0.5" in printed
    assert re.search(r"blocks\.1\.attn1\W+2\b", printed), printed
