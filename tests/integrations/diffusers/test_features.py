"""VSA beside the other things that PyTorch and diffusers do to a model."""

import pytest
import torch
from torch.testing import assert_close

from support.wan import GRID, clip, diffusers, expected, gradients, random_gates, snapshot, step, wan
from tileway.integrations.diffusers import enable_vsa

CPU = torch.device("cpu")
TURNED = (7, 5, 6)  # as many tokens as GRID, so a mix-up would raise no error


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def sparse_wan(**options):
    model = wan()
    return model, enable_vsa(model, 0.5, random_gates(), **options)


def test_checkpointing_recomputes_each_forward_with_its_own_grid_and_sparsity():
    def two_forwards(model, handle):
        first = step(model, clip(GRID))
        handle.sparsity = 0.75
        second = step(model, clip(TURNED))
        handle.sparsity = 0
        return gradients(model, first, second)

    model, handle = sparse_wan()
    model.enable_gradient_checkpointing()
    assert_close(two_forwards(model, handle), two_forwards(*sparse_wan()))


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
@torch.no_grad()
def test_a_compiled_model_follows_the_grid_and_the_handle():
    model, dense = wan(num_layers=1), wan(num_layers=1)
    compiled, gates = torch.compile(model, fullgraph=True, backend="eager"), random_gates(layers=[0])
    step(compiled)
    handle = enable_vsa(compiled, gates=gates)
    for grid, handle.sparsity in ((GRID, 0.5), (GRID, 0.0), (TURNED, 0.75)):
        assert_close(step(compiled, clip(grid)), expected(dense, clip(grid), [handle.sparsity], gates))
    handle.disable()
    assert_close(step(compiled), step(dense))


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
def test_compiled_blocks_share_one_graph_and_train_with_checkpointing():
    (model, _), (eager, _) = sparse_wan(), sparse_wan()
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(gradients(model, step(model) / 32), gradients(eager, step(eager) / 32))


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "whole"])
@pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "gated"])
@torch.no_grad()
def test_all_sparsities_share_a_graph(whole, is_gated):
    """Without gates, sparsity 0 runs diffusers' processor, which is a second graph."""
    model, eager, graphs = wan(num_layers=1), wan(num_layers=1), []
    handles = [enable_vsa(each, gates=random_gates([0]) if is_gated else None) for each in (model, eager)]
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    (model.compile if whole else model.compile_repeated_blocks)(**options)
    for count in range(30):
        for handle in handles:
            handle.sparsity = 1 - count / 29
        assert_close(step(model), step(eager))
    assert len(graphs) == 2 - is_gated


@pytest.mark.parametrize("enabled_first", [True, False])
def test_gates_follow_the_models_dtype(enabled_first):
    model, inputs = wan() if enabled_first else wan().double(), clip(dtype=torch.float64)
    enable_vsa(model, 0.5, random_gates())
    out = step(model.double() if enabled_first else model, inputs)
    assert_close(out, expected(wan().double(), inputs, (0.5, 0.5), random_gates()), rtol=1e-6, atol=1e-6)


def test_fp32_weights_train_under_autocast():
    model, _ = sparse_wan()
    with torch.autocast("cpu", torch.bfloat16):
        out = step(model)
        assert_close(out, expected(wan(), clip(), (0.5, 0.5), random_gates()))
    assert all(x.dtype == torch.float32 and x.isfinite().all() for x in gradients(model, out).values())


@torch.no_grad()
def test_gates_join_a_model_that_stores_its_weights_in_fp8():
    model, dense = wan(), wan()
    for each in (model, dense):
        each.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    enable_vsa(model, 0.5, random_gates())
    assert_close(step(model), expected(dense, clip(), (0.5, 0.5), random_gates()))


def by_layer(model, _folder):
    pytest.importorskip("accelerate").cpu_offload(model, CPU)


def by_block(model, folder):
    model.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=str(folder))


def by_leaf(model, _folder):
    model.enable_group_offload(CPU, offload_type="leaf_level")


@pytest.mark.parametrize("offload", [by_layer, by_block, by_leaf])
@torch.no_grad()
def test_offloading_works_after_gates_and_is_refused_before_them(offload, tmp_path):
    model, _ = sparse_wan()
    resident = step(model)
    offload(model, tmp_path / "after")
    assert_close(step(model), resident)

    model = wan()
    offload(model, tmp_path / "before")
    with pytest.raises(RuntimeError, match="call enable_vsa first"):
        enable_vsa(model, 0.5, random_gates())
    enable_vsa(model, 0.5)
    assert_close(step(model), expected(wan(), clip(), (0.5, 0.5)))


@torch.no_grad()
def test_gates_join_a_model_that_is_offloaded_whole():
    model, _ = pytest.importorskip("accelerate").cpu_offload_with_hook(wan(), CPU)
    enable_vsa(model, 0.5, random_gates())
    assert_close(step(model), step(sparse_wan()[0]))


def test_an_attention_backend_set_meanwhile_outlives_disable():
    model, handle = sparse_wan()
    model.blocks[0].attn1.set_attention_backend("_native_math")
    handle.disable()
    assert model.blocks[0].attn1.processor._attention_backend == "_native_math"


@pytest.fixture
def two_ranks(monkeypatch):
    """This process as the first of two, in PyTorch's group that communicates nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)  # diffusers divides by it
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield diffusers.ContextParallelConfig(ulysses_degree=2)
    torch.distributed.destroy_process_group()


def test_context_parallelism_is_refused_before(two_ranks):
    model = wan()
    model.enable_parallelism(config=two_ranks)
    before = snapshot(model)
    with pytest.raises(NotImplementedError, match="context parallelism"):
        enable_vsa(model)
    assert snapshot(model) == before


def test_context_parallelism_is_refused_after(two_ranks):
    model, handle = sparse_wan()
    model.enable_parallelism(config=two_ranks)
    with pytest.raises(NotImplementedError, match="context parallelism"):
        step(model)
    handle.disable()
    assert all(each._parallel_config is not None for each in model.attn_processors.values())
