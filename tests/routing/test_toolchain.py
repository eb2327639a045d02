"""Triton refuses, with the reason and the fix, where it could not compile."""

import pytest

from tileway.routing import RouteError, RouteWarning, devices, plan, use_route

CUDA_12_8 = ("80", "90", "90a", "100", "100a", "101a", "120", "120a")
CUDA_12_9 = (*CUDA_12_8, "103a", "121a")


def install_ptxas(path, chips):
    path.write_text(f"""#!/bin/sh\necho "Allowed values: {",".join(f"'sm_{chip}'" for chip in chips)}."\n""")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def planned(toys):
    return lambda arch: plan(toys.inner, toys.Facts(), devices.parse_arch(arch))


@pytest.mark.parametrize(
    ("tools", "refused", "variable"),
    [
        ({"ptxas": CUDA_12_8}, ["sm103", "sm110", "sm121"], "TRITON_PTXAS_PATH"),
        ({"ptxas": CUDA_12_8, "ptxas-blackwell": CUDA_12_9}, ["sm110"], "TRITON_PTXAS_BLACKWELL_PATH"),
    ],
)
def test_the_ptxas_that_triton_would_pick_is_asked(box, planned, monkeypatch, tmp_path, tools, refused, variable):
    for name, chips in tools.items():
        install_ptxas(box.tools / name, chips)
    archs = ["sm80", "sm90", "sm100", "sm103", "sm110", "sm120", "sm121"]
    assert [arch for arch in archs if planned(arch).route == "reference"] == refused
    (reason,) = planned("sm110").refused["triton"]
    assert "does not know sm110" in reason
    assert f"set {variable} " in reason
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    assert planned("sm110").route == "reference"
    monkeypatch.setenv(variable, install_ptxas(tmp_path / "ptxas", ["110a"]))
    assert planned("sm110").route == "triton"


def test_a_ptxas_that_gives_no_answer_refuses_nothing(box, planned):
    (box.tools / "ptxas").write_text("not a program")
    assert planned("sm110").route == "triton"


def test_a_future_generation_is_planned_on_triton_but_does_not_run_on_it(box, planned, run):
    install_ptxas(box.tools / "ptxas", CUDA_12_9)
    decision = planned("sm130")
    assert decision.route == "triton"
    assert "does not know sm130" in decision.notes[0]
    box.capability = (13, 0)
    with pytest.warns(RouteWarning, match="does not know sm130"):
        assert run("inner").route == "reference"
    with use_route("triton"), pytest.raises(RouteError, match="does not know sm130"):
        run("inner")


def test_python_h_is_needed_wherever_the_compiler_finds_it(box, planned, monkeypatch, tmp_path):
    (box.include / "Python.h").rename(tmp_path / "Python.h")
    (reason,) = planned("sm90").refused["triton"]
    assert f"Python.h, which is not in {box.include}. Install" in reason
    monkeypatch.setenv("CPATH", f"/nonexistent:{tmp_path}")
    assert planned("sm90").route == "triton"


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME", "HOME"])
def test_the_cache_must_be_writable(planned, monkeypatch, tmp_path, variable):
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.delenv("TRITON_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "not/made/yet"))
    assert planned("sm90").route == "triton"
    assert not (tmp_path / "not").exists()
    (tmp_path / "file").touch(0o755)
    monkeypatch.setenv(variable, str(tmp_path / "file"))
    (reason,) = planned("sm90").refused["triton"]
    assert f"cannot write its cache, {tmp_path / 'file'}" in reason
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "mine:Manager")
    assert planned("sm90").route == "triton"
