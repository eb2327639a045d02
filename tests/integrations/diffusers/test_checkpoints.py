"""Finding a model's own gates and settings: in folders, among variants, and in a Hub cache that the tests build."""

import shutil
import warnings
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from support.wan import clip, diffusers, expected, gates_of, generate, pipeline, random_gates, snapshot, step, wan
from tileway.integrations.diffusers import enable_vsa, trained_for_vsa, vsa_handle

NAME = "someone/fast-wan"
SHARDED = {"max_shard_size": "20KB"}
load = diffusers.WanTransformer3DModel.from_pretrained


def gates(number):
    return {name: x + number / 8 for name, x in random_gates().items()}


def trained(number, *, differs=True, **config):
    """A model with gates and no saved settings, as FastVideo writes it. Each number has other weights."""
    model = wan(**config)
    model.patch_embedding.bias.data += differs * number / 8
    for block in model.blocks:
        block.to_gate_compress = torch.nn.Linear(32, 32)
    model.load_state_dict(gates(number), strict=False)
    return model


def assert_has(model, number):
    assert_close(gates_of(model), {name: x.to(model.dtype) for name, x in gates(number).items()}, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives a revision's folder in an empty cache, with the Hub out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def revision(branch="main", commit="a" * 40):
        repository = tmp_path / "hub/models--someone--fast-wan"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        return repository / "snapshots" / commit

    return revision


@pytest.mark.parametrize("subfolder", ["", "transformer", "run/step-2"])
@pytest.mark.parametrize("is_cached", [False, True], ids=["local", "cached"])
def test_auto_finds_the_subfolder(subfolder, is_cached, cache, tmp_path):
    root = cache() if is_cached else tmp_path / "local"
    trained(1).save_pretrained(root / subfolder)
    trained(2).save_pretrained(root / "another")
    model = load(NAME if is_cached else root, subfolder=subfolder, local_files_only=True)
    assert trained_for_vsa(model)
    enable_vsa(model, gates="auto")
    assert_has(model, 1)


@pytest.mark.parametrize(("branch", "number"), [("main", 1), ("old", 2)])
def test_auto_finds_the_revision(branch, number, cache):
    trained(1).save_pretrained(cache())
    trained(2).save_pretrained(cache("old", "b" * 40))
    model = load(NAME, revision=branch, local_files_only=True)
    enable_vsa(model, gates="auto")
    assert_has(model, number)


@pytest.mark.parametrize(("variant", "number"), [(None, 1), ("ema", 2)])
@pytest.mark.parametrize(("default", "ema"), [({}, {}), (SHARDED, SHARDED), (SHARDED, {}), ({}, SHARDED)])
def test_the_gates_are_those_of_the_models_variant(variant, number, default, ema, tmp_path):
    trained(1).save_pretrained(tmp_path, **default)
    trained(2).save_pretrained(tmp_path, variant="ema", **ema)
    model = load(tmp_path, variant=variant, torch_dtype=torch.bfloat16)
    for source in ("auto", tmp_path):
        handle = enable_vsa(model, gates=source)
        assert_has(model, number)
        handle.disable()


@pytest.mark.parametrize(("differs", "message"), [(False, "several of these"), (True, "none of these")])
def test_variants_that_the_weights_do_not_settle_are_listed_and_can_be_picked(differs, message, tmp_path):
    trained(1, differs=differs).save_pretrained(tmp_path, **SHARDED)
    trained(2, differs=differs).save_pretrained(tmp_path, variant="ema", **SHARDED)
    model = wan()
    with pytest.raises(ValueError, match=rf"(?s){message}.*index\.ema\.json\n.*index\.json") as refusal:
        enable_vsa(model, gates=tmp_path)
    enable_vsa(model, gates=str(refusal.value).splitlines()[1].strip())
    assert_has(model, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_copy_in_16_bits_is_no_rival_and_a_later_cast_no_obstacle(dtype, tmp_path):
    trained(1).save_pretrained(tmp_path)
    trained(1).to(dtype).save_pretrained(tmp_path, variant="half")
    model = load(tmp_path).to(dtype).float()
    enable_vsa(model, gates="auto")
    assert_has(model.to(dtype), 1)


def test_auto_refuses_a_folder_that_holds_another_model_by_now_or_is_gone(tmp_path):
    trained(1).save_pretrained(tmp_path / "model")
    model = load(tmp_path / "model")
    trained(2).save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="none of these checkpoints"):
        enable_vsa(model, gates="auto")
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="pass its file or folder as gates"):
        enable_vsa(model, gates="auto")


def test_gates_in_a_file_of_their_own_beside_the_weights(tmp_path):
    (model := wan()).save_pretrained(tmp_path)
    save_file(gates(1), tmp_path / "gates.safetensors")
    enable_vsa(model, gates=tmp_path)
    assert_has(model, 1)


def test_a_hub_name_in_the_cache_needs_no_network(cache):
    trained(1).save_pretrained(cache() / "transformer")
    for model in (wan(), load(cache() / "transformer")):  # Only the second has the checkpoint's weights.
        enable_vsa(model, gates=NAME)
        assert_has(model, 1)


def test_a_hub_name_downloads_only_the_default_transformer(cache, tmp_path, monkeypatch):
    remote = tmp_path / "remote"
    trained(1).save_pretrained(remote / "transformer", **SHARDED)
    trained(2).save_pretrained(remote / "transformer", variant="ema", **SHARDED)
    trained(3).save_pretrained(remote / "vae")

    def download(name, allow_patterns):
        assert name == NAME
        (cache() / "transformer").mkdir(parents=True)
        for file in remote.glob("*/*"):
            if any(fnmatch(str(file.relative_to(remote)), pattern) for pattern in allow_patterns):
                shutil.copy(file, cache() / file.relative_to(remote))
        return str(cache())

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    enable_vsa(model := wan(), gates=NAME)
    assert_has(model, 1)
    assert not list(cache().glob("*/*ema*"))


@pytest.mark.parametrize(("source", "message"), [(NAME, "the Hub did not give it"), ("a/b.gguf", "does not exist")])
def test_a_name_that_leads_nowhere(source, message):
    with pytest.raises(FileNotFoundError, match=message):
        enable_vsa(wan(), gates=source)


@pytest.mark.parametrize("source", [None, "zeros"])
def test_leaving_out_a_checkpoints_gates_warns(source, tmp_path):
    trained(1).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="has trained gates.*gates='auto'") as caught:
        enable_vsa(load(tmp_path), gates=source)
    assert caught[0].filename == __file__


def test_an_ordinary_checkpoint_is_pointed_to_enable_attention(tmp_path):
    wan().save_pretrained(tmp_path)
    model = load(tmp_path)
    assert not trained_for_vsa(model)
    with pytest.raises(ValueError, match=r"holds no blocks.*enable_attention"):
        enable_vsa(model, gates="auto")
    for each in (model, wan()):
        with pytest.warns(UserWarning, match="without gates.*enable_attention"):
            enable_vsa(each)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        enable_vsa(load(tmp_path), gates="zeros")


@pytest.mark.parametrize("source", [None, random_gates([0])], ids=["plain", "gated"])
def test_the_settings_are_saved_with_the_model(source, tmp_path):
    model = wan()
    enable_vsa(model, 0.1, source, (2, 8, 4), [-1]).sparsity = 0.5
    model.save_pretrained(tmp_path)
    loaded, base = load(tmp_path), wan()
    before = snapshot(loaded)
    assert trained_for_vsa(loaded)
    handle = enable_vsa(loaded, gates="auto")
    enable_vsa(base, gates=tmp_path)
    assert_close(step(loaded), step(model))
    assert torch.equal(step(base), step(model))

    handle.disable()
    enable_vsa(loaded, 0.8, "auto", (4, 4, 4))  # The defaults' values, but given.
    assert_close(step(loaded), expected(wan(), clip(), (0.8, 0), source))
    vsa_handle(loaded).disable()
    assert snapshot(loaded) == before


def test_gates_that_were_lost_in_saving_again_are_missed(tmp_path):
    enable_vsa(model := wan(), gates="zeros")
    model.save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    with pytest.raises(ValueError, match="holds no blocks"):
        enable_vsa(load(tmp_path / "second"), gates="auto")


@pytest.fixture(scope="module")
def two_experts(tmp_path_factory):
    folder, wide = tmp_path_factory.mktemp("pipeline"), {"in_channels": 16, "out_channels": 16}
    pipeline(trained(1, **wide), transformer_2=trained(2, **wide), boundary_ratio=0.9).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("source", ["auto", "folder", NAME])
def test_each_transformer_of_a_pipeline_gets_its_own_gates(source, two_experts, cache):
    shutil.copytree(two_experts, cache())
    pipe = diffusers.WanPipeline.from_pretrained(NAME if source == NAME else two_experts, local_files_only=True)
    enable_vsa(pipe, gates=two_experts if source == "folder" else source)
    assert_has(pipe.transformer, 1)
    assert_has(pipe.transformer_2, 2)


def test_a_transformer_finds_itself_in_a_pipelines_folder(two_experts):
    model = load(two_experts, subfolder="transformer_2")
    enable_vsa(model, gates=two_experts)
    assert_has(model, 2)


def test_one_handle_steers_and_restores_both_transformers(two_experts):
    pipe = diffusers.WanPipeline.from_pretrained(two_experts)
    dense = generate(pipe)
    handle = enable_vsa(pipe, gates="auto", dense_layers=iter([0]))
    handle.sparsity, handle.precision = 0.5, "int8"
    for model in (pipe.transformer, pipe.transformer_2):
        assert (vsa_handle(model).sparsity, vsa_handle(model).precision) == (0.5, "int8")
        assert not model.blocks[0].attn1.processor.is_sparse
    assert not torch.allclose(generate(pipe), dense)
    vsa_handle(pipe).disable()
    assert torch.equal(generate(pipe), dense)


def test_an_error_leaves_both_transformers_as_they_were(two_experts):
    pipe = diffusers.WanPipeline.from_pretrained(two_experts)
    before = snapshot(pipe.transformer)
    for source in (gates(1), two_experts / "transformer", *(two_experts / "transformer").glob("*.safetensors")):
        with pytest.raises(ValueError, match="call enable_vsa on each"):
            enable_vsa(pipe, gates=source)
    pipe.transformer_2 = wan()
    with pytest.raises(FileNotFoundError, match="does not record"):
        enable_vsa(pipe, gates="auto")
    assert snapshot(pipe.transformer) == before


@pytest.mark.parametrize("component", ["transformer", "transformer_2"])
def test_a_pipeline_with_one_transformer_takes_a_state_dict(component):
    enable_vsa(pipeline(**{component: (model := wan())}), gates=gates(1))
    assert_has(model, 1)
