"""examples/capture_heads.py, on a tiny random V-JEPA 2 and a stand-in for the video decoder."""

import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from support.files import ROOT
from tileway.measure.families.attention import captured, oracle

transformers = pytest.importorskip("transformers")


@pytest.fixture
def main(monkeypatch):
    """The script. A clip's name is its number of frames."""

    def opened(name):
        pixels = torch.randint(256, (int(name), 20, 36, 3), dtype=torch.uint8).numpy()
        frames = [SimpleNamespace(to_ndarray=lambda each=each, **_: each) for each in pixels]
        return nullcontext(SimpleNamespace(decode=lambda video: frames))

    monkeypatch.setitem(sys.modules, "av", SimpleNamespace(open=opened))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return runpy.run_path(str(ROOT / "examples/capture_heads.py"))["main"]


@pytest.fixture
def model(monkeypatch):
    sizes = {"crop_size": 16, "patch_size": 4, "frames_per_clip": 4, "hidden_size": 48, "num_attention_heads": 4}
    predictor = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    config = transformers.VJEPA2Config(**sizes, **predictor, num_hidden_layers=3, initializer_range=0.2)
    model = transformers.VJEPA2Model(config).eval()
    monkeypatch.setattr(transformers.VJEPA2Model, "from_pretrained", lambda _: model)
    return model


def test_the_file_holds_what_the_layers_attended_with(main, model, tmp_path):
    outputs = []
    for layer in model.encoder.layer:
        layer.attention.proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0].unflatten(2, (4, 12))))
    main(["8", str(tmp_path / "heads.safetensors")])
    heads = captured.read(tmp_path / "heads.safetensors")
    assert {(x.shape, x.dtype) for x in heads.values()} == {((1, 32, 2, 12), torch.bfloat16)}
    expected = torch.stack([outputs[1][:, :, 1], outputs[2][:, :, 2]], dim=2)
    found = oracle.attention(*(x.float() for x in heads.values()))
    assert (found - expected).norm() < 0.01 * expected.norm()  # The file is rounded to bf16.


@pytest.mark.usefixtures("model")
def test_a_short_clip_is_refused(main, tmp_path):
    with pytest.raises(SystemExit, match=r"too short.* 8 frames"):
        main(["6", str(tmp_path / "heads.safetensors")])
