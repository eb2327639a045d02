"""A Triton kernel that does not compile or load, on a made-up chip that has no cubins and takes CPU tensors."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import tileway
from support.fake_driver import fake_gpu
from support.operations import SAMPLES, in_every_form_of_triton
from support.routes import HAS_GPU
from support.tensors import assert_same
from tileway.integrations.fastvideo.kernel.triton_kernels import attn_qat_train
from tileway.routing import devices, tuned

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="the kernels that do compile need Triton's interpreter")


@pytest.fixture(autouse=True)
def _chip_without_cubins():
    with fake_gpu((13, 0)):
        yield


@pytest.fixture
def break_kernels(monkeypatch):
    """Makes the launch of each kernel that `is_broken` raise from a module of Triton's. Returns their names."""
    broken, launcher = [], triton.runtime.KernelInterface.__getitem__

    def install(is_broken=lambda _: True, error=None, module="triton.compiler.compiler"):
        def launch(kernel, grid):
            if is_broken(kernel.__name__):
                broken.append(kernel.__name__)
                raised = error or triton.OutOfResources(116736, 101376, "shared memory")
                exec("raise error", {"__name__": module, "error": raised})
            return launcher(kernel, grid)

        monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launch)
        return broken

    return install


def explained(sample):
    return tileway.explain(sample.function, **sample.inputs, **sample.options)


@in_every_form_of_triton
def test_the_next_route_runs_in_that_call_and_from_then_on(sample, break_kernels):
    broken = break_kernels()
    with tileway.use_route("reference"):
        expected = sample.mapped(torch.clone).results()
    assert explained(sample).route == "triton"
    with pytest.warns(tileway.RouteWarning, match="shared memory, Required: 116736"):
        assert_same(sample.results(), expected)
    broken.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", tileway.RouteWarning)
        assert_same(sample.results(), expected)
    decision = explained(sample)
    assert (broken, decision.route) == ([], "reference")
    assert "cannot compile or load" in decision.refused["triton"][0]


@pytest.mark.parametrize("name", ["block_sparse_attention", "qat_attention"])
def test_a_backward_falls_back_after_its_forward_has_run(name, break_kernels):
    sample = SAMPLES[name]()
    break_kernels(lambda kernel: "dkdv" in kernel)
    with pytest.warns(tileway.RouteWarning, match="dkdv") as caught:
        sample.assert_accurate()
    assert len([each for each in caught if each.category is tileway.RouteWarning]) == 1


def test_a_stage_falls_back_alone(break_kernels):
    sample = SAMPLES["vsa"]()
    break_kernels(lambda kernel: "mean" in kernel)
    with pytest.warns(tileway.RouteWarning, match="block_mean on sm130 falls back"):
        sample()
    decision = explained(sample)
    assert (decision.route, decision.route_of("block_mean")) == ("triton", "reference")


def test_logits_are_added_once_in_place(break_kernels):
    sample = SAMPLES["markov_logits"]()
    with tileway.use_route("reference"):
        expected = sample()
    break_kernels()
    with pytest.warns(tileway.RouteWarning):
        sample(out=sample.tensors["base"])
    assert_same(sample.tensors["base"], expected)


@pytest.mark.parametrize("is_qat", [True, False])
def test_the_entry_of_fastvideo_falls_back_too(break_kernels, is_qat):
    break_kernels()
    q = torch.randn(1, 1, 64, 64, dtype=torch.float16, requires_grad=True)
    flags = True, False, True, is_qat, False, True, True, False, False, False
    with pytest.warns(tileway.RouteWarning, match="cannot compile"):
        (dq,) = torch.autograd.grad(attn_qat_train.attention(q, q, q, False, 0.125, *flags).sum(), q)
    assert dq.isfinite().all()


def test_a_forced_route_or_strictness_raises_on_every_call(break_kernels, monkeypatch):
    sample = SAMPLES["block_mean"]()
    break_kernels()
    for _ in range(2):
        with tileway.use_route("triton"), pytest.raises(tileway.RouteError, match=r"use_route forces.*shared memory"):
            sample()
    assert explained(sample).route == "triton"
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    for _ in range(2):
        with pytest.raises(tileway.RouteError, match=r"(?s)TILEWAY_STRICT.*shared memory"):
            sample()


def test_a_tuned_route_is_not_a_forced_one(break_kernels, monkeypatch):
    monkeypatch.setattr(devices, "model_of", lambda _: "X1")
    tuned.save("X1", {"block_mean": ["triton"]})
    sample = SAMPLES["block_mean"]()
    assert explained(sample).source == str(tuned.path())
    break_kernels()
    with pytest.warns(tileway.RouteWarning):
        sample.assert_accurate()


@pytest.mark.parametrize(
    ("message", "module"),
    [
        ("Pointer argument (at 0) cannot be accessed from Triton", "triton.backends.nvidia.driver"),
        ("Triton Error [CUDA]: out of memory", "triton.compiler.compiler"),
        ("Triton Error [CUDA]: an illegal memory access was encountered", "triton.compiler.compiler"),
    ],
)
def test_any_other_error_passes_through(break_kernels, message, module):
    sample, error = SAMPLES["block_mean"](), RuntimeError(message)
    break_kernels(error=error, module=module)
    with pytest.raises(RuntimeError) as raised:
        sample()
    assert raised.value is error
    assert explained(sample).route == "triton"


WITH_THE_REAL_COMPILER = """
import sys, torch, triton, tileway
from support.fake_driver import fake_gpu
from support.triton_target import AbsentDriver

class Driver(AbsentDriver):
    launcher_cls = staticmethod(lambda *_: None)
    utils = type("Utils", (), {"get_device_properties": lambda _: {"max_shared_mem": -1}})

if sys.argv[1] != "none":
    triton.runtime.driver.set_active(Driver(int(sys.argv[1])))
with fake_gpu((9, 0)):
    tileway.runtime.manifest.DIRECTORY /= "absent"
    assert tileway.block_mean(torch.ones(1, 64, 1, 64).half()).eq(1).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "error"), [("none", "RuntimeError"), ("80", "PTXAS"), ("90", "OutOfResources")])
def test_tritons_own_errors_are_recognised(chip, error):
    """It finds no driver, its ptxas rejects an option, or the kernel needs more shared memory than the chip has."""
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    settings |= {"PTXAS_OPTIONS": "--no-such-option"} if error == "PTXAS" else {}
    command = [sys.executable, "-c", WITH_THE_REAL_COMPILER, chip]
    child = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300, check=False)
    assert child.returncode == 0, child.stderr
    assert any("cannot compile or load" in line and error in line for line in child.stderr.splitlines()), child.stderr
