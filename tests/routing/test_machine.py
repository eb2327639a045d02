import pytest
import torch

from tileway.routing import RouteError, RouteWarning, use_route
from tileway.runtime.manifest import CubinError

pytestmark = pytest.mark.filterwarnings("error::tileway.routing.RouteWarning")


def refuse_to_load(name, capability):
    raise CubinError("CUDA_ERROR_INVALID_IMAGE")


FAULTS = {
    "attend.sm90a.cubin is damaged": lambda box: (box.cubins / "attend.sm90a.cubin").write_text("flipped"),
    "attend.sm90a.cubin is missing": lambda box: (box.cubins / "attend.sm90a.cubin").unlink(),
    "manifest.json is missing": lambda box: (box.cubins / "manifest.json").unlink(),
    "manifest.json is damaged": lambda box: (box.cubins / "manifest.json").write_text("{"),
    "lists no cubin named attend": lambda box: (box.cubins / "manifest.json").write_text(
        '{"version": 1, "cuda": "12.9", "cubins": []}'
    ),
    "driver is too old": lambda box: setattr(box, "cuda", (11, 8)),
    "no NVIDIA driver": lambda box: setattr(box, "cuda", None),
    "INVALID_IMAGE": lambda box: setattr(box.kernel, "probe", refuse_to_load),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_fault_warns_once_and_the_next_route_runs(run, box, monkeypatch, reason):
    FAULTS[reason](box)
    with pytest.warns(RouteWarning, match=reason) as caught:
        routes = [run().route, run(length=256).route]
    assert (routes, len(caught)) == (["triton", "triton"], 1)
    assert reason in run().refused["cubin"][0]
    with use_route("cubin"), pytest.raises(RouteError, match=reason):
        run()
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    with pytest.raises(RouteError, match=reason):
        run()


def test_a_fault_that_costs_the_call_nothing_is_quiet(run, box):
    (box.cubins / "attend.sm90a.cubin").unlink()
    with use_route("triton"):
        assert "missing" in run().refused["cubin"][0]
    assert not box.loaded


def test_a_fault_in_a_stage_warns_from_its_parent(run, box):
    (box.cubins / "pool.sm90a.cubin").unlink()
    with pytest.warns(RouteWarning, match="pool on sm90 falls back to triton"):
        decision = run()
    assert (decision.route, decision.route_of("pool")) == ("cubin", "triton")


def test_an_unheard_of_chip_gets_triton_quietly(run, box):
    box.capability = (13, 0)
    assert (run().route, run().refused["cubin"]) == ("triton", ["no cubin of attend is built for sm130"])


def test_cubins_need_no_triton_and_no_compiler(run, box, monkeypatch):
    box.triton = False
    monkeypatch.setenv("CC", "/nonexistent")
    installed, compiler = run().refused["triton"]
    assert "not installed" in installed
    assert "CC='/nonexistent'" in compiler
    assert run().route == "cubin"
    assert box.loaded == [("attend", (9, 0)), ("pool", (9, 0))]


@pytest.mark.parametrize(("program", "found"), [("gcc", True), ("clang", True), ("cc", False)])
def test_the_compiler_is_looked_for_as_triton_does(run, monkeypatch, tmp_path, program, found):
    (tmp_path / program).touch(0o755)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ("triton" not in run().refused) == found


def test_triton_takes_cpu_tensors_only_when_forced_and_interpreted(run, monkeypatch):
    with use_route("triton"), pytest.raises(RouteError, match="TRITON_INTERPRET=1"):
        run(device="cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CC", "/nonexistent")
    assert (run(device="cpu").route, run(device="cpu").arch) == ("reference", "cpu")
    with use_route("triton"):
        assert run(device="cpu").route_of("pool") == "triton"


@pytest.mark.parametrize(("hip", "capability", "reason"), [("6.4", (9, 4), "ROCm"), (None, (7, 5), "sm80 or newer")])
def test_an_unsupported_gpu_runs_the_reference(run, box, monkeypatch, hip, capability, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    box.capability = capability
    with pytest.warns(RouteWarning, match=reason):
        assert run().route == "reference"


def test_cubins_are_loaded_once_for_each_device(run, box):
    for device, length in [("cuda:0", 1), ("cuda:0", 2), ("cuda:1", 1)]:
        run("pool", device, length=length)
    assert len(box.loaded) == 2
