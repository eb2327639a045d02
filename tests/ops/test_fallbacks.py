"""What happens to real calls when no route is forced, on a healthy installation and on a broken one."""

import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

import tileway
from support.operations import in_every_form_of_cubins, inference_only, trained_attentions, with_cubins
from support.routes import HAS_GPU, IS_HOPPER
from support.tensors import assert_same
from tileway.routing import devices, operations, selector
from tileway.runtime import manifest

needs_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None  # importing it now fails
import tileway
from support.operations import SAMPLES, WITHOUT_CUBINS
for name in SAMPLES.keys() - WITHOUT_CUBINS:
    sample = SAMPLES[name]()
    assert all(x.isfinite().any() for x in sample.results().values())
    print(tileway.explain(sample.function, **sample.inputs, **sample.options).route)
"""


@pytest.fixture(autouse=True)
def _fresh_selector():
    selector.reset()
    yield
    selector.reset()


@pytest.fixture(params=["flipped", "deleted"])
def damaged(request, tmp_path, monkeypatch):
    """The name of a broken file in a copy of the cubins."""
    monkeypatch.setattr(manifest, "DIRECTORY", shutil.copytree(manifest.DIRECTORY, tmp_path / "cubins"))
    path = manifest.find("sm90/block_sparse/dq", (9, 0)).path
    if request.param == "deleted":
        path.unlink()
    else:
        image = bytearray(path.read_bytes())
        image[len(image) // 2] ^= 1
        path.write_bytes(image)
    return path.name


def route_warnings(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    return [str(warning.message) for warning in caught if warning.category is tileway.RouteWarning]


@pytest.mark.gpu
@needs_hopper
@in_every_form_of_cubins
def test_hopper_takes_the_cubins_without_a_word(sample):
    decision = tileway.explain(sample.function, **sample.inputs, **sample.options)
    assert {each.route for each in (decision, *decision.stages)} == {"cubin"}
    assert route_warnings(sample.results) == []


@pytest.mark.gpu
@needs_hopper
@trained_attentions
def test_a_damaged_cubin_warns_once_and_the_result_stays_right(sample, damaged):
    (message,) = route_warnings(sample.assert_accurate, sample.assert_accurate)
    assert damaged in message
    assert f"falls back to {'triton' if sample.function is tileway.qat_attention else 'cubin_portable'}" in message


@pytest.mark.gpu
@needs_hopper
@trained_attentions
def test_a_damaged_cubin_is_an_error_when_strict_or_forced(sample, damaged, monkeypatch):
    with tileway.use_route("cubin"), pytest.raises(tileway.RouteError, match=damaged):
        sample()
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    with pytest.raises(tileway.RouteError, match=damaged):
        sample()


@with_cubins
def test_each_cubin_that_an_operation_needs_is_missed_by_name(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "DIRECTORY", shutil.copytree(manifest.DIRECTORY, tmp_path / "cubins"))
    hopper, routes = devices.parse_arch("sm90"), operations()[sample.function.__name__].routes
    needs = {route.name: route.on(hopper).cubins for route in routes}
    for cubin in needs["cubin"]:
        path = manifest.find(cubin, (9, 0)).path
        hidden = path.rename(tmp_path / path.name)
        selector.reset()
        decision = sample.planned("sm90")
        is_portable_left = "cubin_portable" in needs and cubin not in needs["cubin_portable"]
        assert decision.route == ("cubin_portable" if is_portable_left else "triton")
        assert path.name in str(decision)
        hidden.rename(path)


@pytest.mark.gpu
def test_a_gpu_call_that_lands_on_the_reference_says_so_once(sample, monkeypatch):
    wide = sample.mapped(torch.Tensor.double)
    (message,) = route_warnings(wide.results, wide.results)
    assert "float64" in message
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    with pytest.raises(tileway.RouteError, match="float64"):
        wide()


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU and not IS_HOPPER, reason="qat_attention needs Triton on this GPU")
def test_the_default_route_needs_neither_triton_nor_a_c_compiler():
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "CC": "/nonexistent", "TILEWAY_STRICT": "1"}
    command = [sys.executable, "-c", WITHOUT_TRITON]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False)
    assert child.returncode == 0, child.stderr
    assert set(child.stdout.split()) == {"cubin" if HAS_GPU else "reference"}


@pytest.mark.filterwarnings("ignore::tileway.RouteWarning")
@inference_only
def test_a_repeated_call_follows_each_new_override(sample, monkeypatch):
    wide = sample.mapped(torch.Tensor.double)
    expected = wide()
    with tileway.use_route("triton"), pytest.raises(tileway.RouteError, match="float64"):
        wide()
    for variable in ("TILEWAY_ROUTE", f"TILEWAY_ROUTE_{sample.function.__name__.upper()}"):
        assert_same(wide(), expected)
        monkeypatch.setenv(variable, "triton")
        with pytest.raises(tileway.RouteError, match="float64"):
            wide()
        monkeypatch.delenv(variable)
