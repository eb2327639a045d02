import os
import platform
import sys
from importlib import metadata
from unittest.mock import Mock

import pytest
import torch

import tileway
from support.files import files
from tileway.routing import devices
from tileway.runtime import driver


def test_a_sound_installation(cli, cubins):
    done = cli("info", "--json")
    report = done.json
    assert (done.code, report["version"], report["devices"], report["problems"]) == (0, tileway.__version__, [], [])
    assert {"name": "portable/tiles/topk", "arch": "sm100", "ok": True} in report["cubins"]
    assert len(report["cubins"]) == len(files(cubins, "*.cubin"))
    assert cli("info").out.endswith("No problems found.\n")


def test_it_gives_what_a_bug_report_needs(cli, monkeypatch, tmp_path):
    for name, version in (("diffusers", "0.99.1"), ("transformers", "9.9.2")):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.setitem(sys.modules, name, None)  # An import would fail.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"PRETTY_NAME": "Some Linux 3"})
    expected = {
        "os": f"Some Linux 3, Linux {os.uname().release}",
        "glibc": os.confstr("CS_GNU_LIBC_VERSION").removeprefix("glibc "),
        "machine": os.uname().machine,
        "torch_cuda": "12.6",
        "diffusers": "0.99.1",
        "transformers": "9.9.2",
    }
    report, table = cli("info", "--json").json, cli("info").out
    assert {key: report[key] for key in expected} == expected
    assert [value for value in expected.values() if value not in table] == []


def test_a_bare_system_is_no_problem(cli, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", Mock(side_effect=FileNotFoundError))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(metadata, "version", Mock(side_effect=metadata.PackageNotFoundError))
    report = cli("info", "--json").json
    assert (report["os"], report["problems"]) == (f"Linux {os.uname().release}", [])
    assert [report[key] for key in ("glibc", "triton", "diffusers", "transformers")] == [None] * 4
    assert cli("info").out.count("not installed") == 3


def test_each_damaged_or_missing_cubin_is_named(cli, cubins):
    (cubins / "portable-tiles-topk.sm90a.cubin").write_text("flipped")
    (cubins / "portable-tiles-mean.sm100.cubin").unlink()
    done = cli("info", "--json")
    assert done.code == 1
    assert [cubin["name"] for cubin in done.json["cubins"] if not cubin["ok"]] == [
        "portable/tiles/mean",
        "portable/tiles/topk",
    ]
    missing, damaged = done.json["problems"]
    assert "portable-tiles-mean.sm100.cubin is missing" in missing
    assert "portable-tiles-topk.sm90a.cubin is damaged" in damaged
    assert cli("info").out.count("BROKEN") == 2


def test_one_problem_does_not_hide_the_next(cli, cubins, routes_file, monkeypatch):
    (cubins / "manifest.json").write_text("{")
    routes_file.write_text("[routes")
    monkeypatch.setenv("TILEWAY_STRICT", "maybe")
    monkeypatch.setenv("TILEWAY_CHEK", "1")
    done = cli("info")
    assert done.code == 1
    for problem in ("manifest.json is damaged", f"{routes_file} is damaged", "'maybe'", "Did you mean TILEWAY_CHECK?"):
        assert problem in done.out


@pytest.mark.parametrize(
    ("cuda", "compiler", "problem"), [((11, 8), None, "525 or newer"), ((12, 0), "/nonexistent", "C compiler")]
)
def test_what_a_gpu_lacks(cli, monkeypatch, cuda, compiler, problem):
    monkeypatch.setattr(devices, "visible_gpus", lambda: [devices.Gpu(0, "H100", devices.parse_arch("90"), 80 << 30)])
    monkeypatch.setattr(driver, "cuda_version", lambda: cuda)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    done = cli("info")
    assert done.code == 1
    assert "H100, sm90, 80 GiB" in done.out
    assert problem in done.out


def test_a_misspelt_choice_is_a_problem(cli, monkeypatch):
    monkeypatch.setenv("TILEWAY_QAT_DV", "rowmax")
    assert cli("info", "--json").json["problems"] == ["TILEWAY_QAT_DV is 'rowmax', expected row_max or normalized"]


def test_a_name_that_is_not_utf_8_is_shown(cli, monkeypatch):
    monkeypatch.setenv("TILEWAY_STRICT\udcff", "1")
    assert "Did you mean TILEWAY_STRICT?" in " ".join(cli("info").out.split())


def test_overrides_are_listed_strongest_first(cli, routes_file, monkeypatch):
    routes_file.write_text('[routes]\nvsa = "triton"\n')
    monkeypatch.setenv("TILEWAY_ROUTE", "reference")
    assert cli("info", "--json").json["overrides"] == [
        {"op": None, "route": "reference", "source": "TILEWAY_ROUTE"},
        {"op": "vsa", "route": "triton", "source": str(routes_file)},
    ]


def test_a_ptxas_that_does_not_know_the_gpu_is_a_problem(cli, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(devices, "visible_gpus", lambda: [devices.Gpu(0, "X1", devices.parse_arch("990"), 80 << 30)])
    assert [problem for problem in cli("info", "--json").json["problems"] if "does not know sm990" in problem]


def test_a_cache_that_cannot_be_written_is_a_problem(cli, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
    done = cli("info", "--json")
    assert (done.code, len(done.json["problems"])) == (1, 1)
    assert "Set TRITON_CACHE_DIR" in done.json["problems"][0]
