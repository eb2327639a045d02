"""One graph serves every layer, step and setting, and its calls are counted."""

import copy

import pytest
import torch

from support import wan
from support.diffusion_models import EVERYWHERE, FLUX, HUNYUAN_15, MINIMAX, MODELS, counts, spy, step, tiny
from tileway import RouteWarning
from tileway.integrations.diffusers import attention_handle, enable_attention
from tileway.integrations.diffusers.any_model import compiled, interception

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tileway.RouteWarning")]


@pytest.fixture
def graphs():
    """A back end that keeps the graphs that it is given."""

    class Backend(list):
        __hash__, __eq__ = object.__hash__, object.__eq__

        def __call__(self, graph, _):
            self.append(graph)
            return graph

    torch.compiler.reset()
    yield Backend()
    torch.compiler.reset()


def test_compiled_blocks_share_one_graph_over_steps_and_settings(graphs):
    pipe = wan.pipeline(tiny(in_channels=16, out_channels=16, num_layers=3)[0])
    handle = enable_attention(pipe, sparsity=0.5, dense_until=0.3, min_tokens=64, measure=True)
    size = {"num_frames": 9, "height": 128, "width": 128, "num_inference_steps": 3, "guidance_scale": 1}

    def generate():
        handle.reset()
        latents = torch.randn(1, 16, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        video = pipe(prompt_embeds=torch.ones(1, 4, 8), latents=latents, output_type="latent", **size).frames
        return video, handle.report()

    eager, report = generate()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=graphs)
    video, compiled_report = generate()
    assert torch.equal(video, eager)
    assert compiled_report == report
    for handle.sparsity, handle.precision in ((0.7, "int8"), (0.0, "full")):
        assert not torch.equal(generate()[0], eager)

    assert len(graphs) == 1


@pytest.mark.parametrize("name", [FLUX, MINIMAX])
def test_a_whole_model_has_no_graph_break_and_finds_its_text(name, graphs, monkeypatch):
    model, inputs = tiny(name)
    whole = torch.compile(model, fullgraph=True, backend=graphs)
    handle, seen = enable_attention(whole, sparsity=0.7, **EVERYWHERE), spy(monkeypatch)
    out, first = step(whole, inputs), len(graphs)
    assert [(call["prefix"], call["suffix"]) for call in seen] == MODELS[name].exact
    assert torch.equal(out, step(model, inputs))
    handle.sparsity = 0.3
    assert not torch.equal(step(whole, inputs), out)
    assert len(graphs) == first
    assert set(counts(handle, "sparse").values()) == {3}


def test_a_graph_holds_no_square_mask(graphs):
    model, inputs = tiny(HUNYUAN_15, num_layers=1)
    handle = enable_attention(model, **EVERYWHERE)
    eager = step(model, inputs)
    model.transformer_blocks[0].compile(fullgraph=True, backend=graphs)
    assert torch.equal(step(model, inputs), eager)
    assert counts(handle) == {"transformer_blocks.0.attn": 2}


@pytest.mark.usefixtures("graphs")
def test_a_functionalised_graph_counts_for_its_own_copy_and_warns():
    model, inputs = tiny(num_layers=1)
    with torch.inference_mode():
        handle = enable_attention(model)
    twin = copy.deepcopy(model)
    with pytest.warns(RouteWarning, match=r"min_tokens \(1\)"):
        step(torch.compile(twin, fullgraph=True, backend="aot_eager"), inputs)
    assert counts(attention_handle(twin), "host") == {"blocks.0.attn1": 1, "blocks.0.attn2": 1}
    assert counts(handle, "host") == {}


@pytest.mark.usefixtures("graphs")
def test_checkpointed_training_compiles_and_stays_with_the_host():
    model, inputs = tiny(num_layers=1)
    model.enable_gradient_checkpointing()
    weight = model.blocks[0].attn1.to_q.weight
    own = torch.autograd.grad(model(**inputs).sample.sum(), weight)
    enable_attention(model, sparsity=0.7, **EVERYWHERE)
    with pytest.warns(RouteWarning, match="gradients"):
        out = torch.compile(model, fullgraph=True, backend="eager")(**inputs).sample
    torch.testing.assert_close(torch.autograd.grad(out.sum(), weight), own)


def test_enabling_and_disabling_reach_blocks_that_have_already_run_compiled(graphs):
    model, inputs = tiny(num_layers=1)
    model.compile_repeated_blocks(fullgraph=True, backend=graphs)
    own = step(model, inputs)
    handle = enable_attention(model, sparsity=0.7, **EVERYWHERE)
    assert not torch.equal(step(model, inputs), own)
    handle.disable()
    assert torch.equal(step(model, inputs), own)
    assert counts(handle) == {"blocks.0.attn1": 1}


def test_an_exported_program_holds_the_plain_operator():
    model, inputs = tiny(num_layers=1)
    enable_attention(model, sparsity=0.7, **EVERYWHERE)
    with torch.no_grad():
        program = torch.export.export(model, (), inputs | {"return_dict": False}, strict=False)
    ours = [node.target.name() for node in program.graph.nodes if "tileway" in str(node.target)]
    assert ours == ["tileway::attention"]
    assert torch.equal(step(program.module(), inputs), step(model, inputs))


def test_the_operator_is_what_it_declares():
    model, _ = tiny()
    enable_attention(model)
    q, address = torch.randn(1, 2, 8, 16).transpose(1, 2), interception.layer_of(model.blocks[0].attn1).address
    results = torch.library.opcheck(compiled.attend, (q, q, q, None, None, address, None, 0, False))
    assert set(results.values()) == {"SUCCESS"}
    with pytest.raises(RuntimeError, match="cannot outlive"):
        compiled.leave(address + 1, "dropout")
