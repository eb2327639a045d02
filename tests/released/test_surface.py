"""A program written against release 0.1.0 keeps working.

`surface.json` records that release. A later one may add to it, but a failure here is mended in the code and never in
the record. These tests use public names alone, so that they hold wherever the internals move.
"""

import builtins
import json
import os
import shutil
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import tileway
from released.compatibility import command_breaks, commands, json_breaks, json_keys, name_breaks, schema_breaks
from released.describe import signature
from tileway.cli import app

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
RELEASED = json.loads((HERE / "surface.json").read_text(encoding="utf-8"))


def python(*arguments):
    """The JSON that a new process prints. It sees this tileway and no GPU, and none of the developer's settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TILEWAY_", "FASTVIDEO_"))}
    environment |= {"PYTHONPATH": str(Path(tileway.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def printed(line, exit_code=0):
    result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def info():
    """The machine may have problems of its own, such as an old driver."""
    result = CliRunner().invoke(app, ["info", "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (1 if report["problems"] else 0)
    return report


def assert_compatible(breaks, old, new):
    assert old
    assert not [f"{name}: {problem}" for name in old for problem in breaks(old[name], new.get(name))]


@pytest.fixture(scope="module")
def present():
    return python(HERE / "describe.py")


@pytest.fixture
def routes_file():
    """The file that the release wrote for `tileway override set`, in the place where it wrote it."""
    folder = Path(os.environ["XDG_CONFIG_HOME"], "tileway")
    folder.mkdir()
    return Path(shutil.copy(HERE / "routes.toml", folder))


@pytest.mark.parametrize("module", RELEASED["names"])
def test_names_keep_their_signatures(present, module):
    assert_compatible(name_breaks, RELEASED["names"][module], present["names"][module])


@pytest.mark.parametrize("module", RELEASED["exported"])
def test_a_star_import_keeps_its_names(module):
    assert set(RELEASED["exported"][module]) <= set(import_module(module).__all__)


def test_modules_are_attributes_after_importing_tileway_alone():
    modules = [module for module in RELEASED["names"] if module.startswith("tileway.")]
    names = ", ".join(f"{module}.__name__" for module in modules)
    found = python("-c", f"import json, tileway; print(json.dumps([tileway.__version__, {names}]))")
    assert found[0] == tileway.__version__
    assert len(found[1:]) == len(modules) > 0


@pytest.mark.parametrize("name", RELEASED["bases"])
def test_errors_and_warnings_keep_their_bases(name):
    assert issubclass(getattr(tileway, name), getattr(builtins, RELEASED["bases"][name]))


def assert_members(instance, name):
    assert isinstance(instance, reduce(getattr, name.split(".")[1:], tileway))
    members = {member: getattr(instance, member) for member in RELEASED["members"][name]}
    forms = {member: signature(value) if callable(value) else type(value).__name__ for member, value in members.items()}
    assert_compatible(name_breaks, RELEASED["members"][name], forms)


def test_a_decision_keeps_its_members():
    q = torch.empty(1, 64, 1, 64)
    assert_members(tileway.explain(tileway.vsa, q, q, q, grid=(4, 4, 4), topk=1), "tileway.Decision")


def test_a_tile_layout_keeps_its_members():
    assert_members(tileway.TileLayout((4, 4, 4)), "tileway.TileLayout")


@pytest.mark.slow
def test_a_vsa_handle_keeps_its_members():
    wan = pytest.importorskip("diffusers", reason="needs diffusers").WanTransformer3DModel
    model = wan(num_attention_heads=1, attention_head_dim=64, num_layers=1, ffn_dim=8, text_dim=8)
    handle = tileway.integrations.diffusers.enable_vsa(model)
    assert_members(handle, "tileway.integrations.diffusers.VsaHandle")
    handle.sparsity = 0.5
    assert handle.sparsity == 0.5


@pytest.mark.parametrize("group", ["operators", "stand_in_operators"])
def test_operators_keep_their_schemas(present, group):
    assert_compatible(schema_breaks, RELEASED[group], present[group])


def test_commands_keep_their_arguments_and_options():
    assert_compatible(command_breaks, RELEASED["commands"], commands(typer.main.get_command(app)))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("arch", ["cpu", "sm80", "sm90", "sm100", "sm120", "sm_90", "90", "9.0"])
def test_routes_keeps_the_spellings_of_its_values(arch, dtype):
    assert [row["op"] for row in printed(f"routes vsa,topk_mask --arch {arch} --dtype {dtype}")] == ["vsa", "topk_mask"]


def test_the_json_of_info_keeps_its_keys(monkeypatch):
    monkeypatch.setenv("TILEWAY_ROUTE_BLOCK_MEAN", "reference")
    assert not list(json_breaks(RELEASED["json"]["info"], json_keys(info())))


@pytest.mark.parametrize(("line", "exit_code"), [("routes vsa --arch cpu", 0), ("routes block_mean --arch cpu", 1)])
def test_the_json_of_routes_keeps_its_keys(monkeypatch, line, exit_code):
    monkeypatch.setenv("TILEWAY_ROUTE_BLOCK_MEAN", "cubin" if exit_code else "reference")
    assert not list(json_breaks(RELEASED["json"][line], json_keys(printed(line, exit_code))))


@pytest.mark.slow
@pytest.mark.parametrize("line", ["smoke block_mean", "bench block_mean --budget 0 --mode forward"])
def test_the_json_of_a_measurement_keeps_its_keys(line):
    rows = python("-m", "tileway", *line.split(), "--json")
    assert not list(json_breaks(RELEASED["json"][line], json_keys(rows)))


@pytest.mark.parametrize("command", RELEASED["gpu_json"])
def test_the_keys_that_only_a_gpu_gives_stay_documented(command):
    section = (DOCS / "cli.md").read_text(encoding="utf-8").split(f"## `tileway {command}")[1].split("\n## ")[0]
    assert not [key for key in RELEASED["gpu_json"][command] if f'"{key}"' not in section and f"`{key}`" not in section]


def test_operations_keep_their_routes():
    """On a CPU every route but the reference refuses, so each row names all the routes of its operation."""
    found = {row["op"]: {row["route"], *row["refused"]} for row in printed("routes --arch cpu")}
    assert_compatible(lambda old, new: set(old) - (new or set()), RELEASED["routes"], found)


def test_variables_stay_documented():
    page = (DOCS / "routes.md").read_text(encoding="utf-8")
    assert not [name for name in RELEASED["variables"] if f"`{name}`" not in page]


@pytest.mark.parametrize("name", [name for name, values in RELEASED["variables"].items() if values])
def test_variables_keep_their_values(monkeypatch, name):
    """`tileway info` reports a bad value, which shows that the variable is still read."""
    before = info()["problems"]
    for value in RELEASED["variables"][name]:
        monkeypatch.setenv(name, value)
        assert info()["problems"] == before
    monkeypatch.setenv(name, "nonsense")
    assert any(name in problem and "nonsense" in problem for problem in info()["problems"])


@pytest.mark.parametrize("op", RELEASED["routes"])
def test_variables_force_a_route(monkeypatch, op):
    for name in ("TILEWAY_ROUTE", f"TILEWAY_ROUTE_{op.upper()}"):
        monkeypatch.setenv(name, "reference")
        (row,) = printed(f"routes {op} --arch sm90")
        assert (row["route"], row["source"]) == ("reference", name)


def test_home_stands_in_for_the_config_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert info()["config"] == str(tmp_path / ".config/tileway/routes.toml")


def test_the_released_routes_file_forces_its_routes(routes_file):
    (row,) = printed("routes vsa --arch sm90")
    assert (row["route"], row["source"]) == ("reference", str(routes_file))


@pytest.mark.usefixtures("routes_file")
def test_the_released_routes_file_can_be_listed_and_edited():
    saved = {"vsa": "reference", "qat_attention": "triton_long"}
    assert printed("override list") == saved
    assert printed("override set block_mean cubin") == saved | {"block_mean": "cubin"}
    assert printed("override unset block_mean") == saved
