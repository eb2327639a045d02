import subprocess
import sys

import pytest

from tileway.cli.comfyui import LOADER, MARK

INSTALL_WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
from tileway.cli import main
try:
    main(["comfyui", "install", sys.argv[1]])
except SystemExit as stop:
    assert stop.code == 0
sys.modules["tileway.integrations"] = None
runpy.run_path(sys.argv[2])
"""


@pytest.fixture
def loader(tmp_path):
    (tmp_path / "ComfyUI/custom_nodes").mkdir(parents=True)
    return tmp_path / "ComfyUI/custom_nodes/tileway_nodes.py"


def test_a_second_install_writes_nothing(cli, loader):
    first = cli("comfyui", "install", loader.parents[1])
    assert (first.code, first.out, list(loader.parent.iterdir())) == (0, f"wrote {loader}\n", [loader])
    assert "Restart ComfyUI" in first.err
    written = loader.stat().st_mtime_ns
    assert cli("comfyui", "install", loader.parents[1]) == (0, f"{loader} is up to date\n", "")
    assert (loader.stat().st_mtime_ns, loader.read_text()) == (written, LOADER)


def test_the_loader_of_another_release_is_replaced(cli, loader):
    loader.write_text(f"{MARK}import something_older\n")
    assert cli("comfyui", "install", loader.parents[1]).out == f"updated {loader}\n"
    assert loader.read_text() == LOADER


def test_a_checkout_without_custom_nodes_gets_the_folder(cli, tmp_path):
    (tmp_path / "comfy").mkdir()
    (tmp_path / "folder_paths.py").touch()
    assert cli("comfyui", "install", tmp_path).code == 0
    assert (tmp_path / "custom_nodes/tileway_nodes.py").read_text() == LOADER


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ("missing", "missing does not exist"),
        ("cubins/manifest.json", "manifest.json is not a folder"),
        ("cubins", "cubins is no ComfyUI: it has no custom_nodes/"),
        (".", "ComfyUI?"),
        ("ComfyUI/custom_nodes", "ComfyUI?"),
    ],
)
@pytest.mark.usefixtures("loader")
def test_a_folder_that_is_no_comfyui_is_refused(cli, tmp_path, given, hint):
    before = sorted(tmp_path.rglob("*"))
    done = cli("comfyui", "install", tmp_path / given)
    assert (done.code, done.out, sorted(tmp_path.rglob("*"))) == (2, "", before)
    assert done.err.endswith(f"{hint}\n")


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda path: path.write_text("print('mine')\n"), id="text"),
        pytest.param(lambda path: path.write_bytes(b"\xff\x00"), id="bytes"),
        pytest.param(lambda path: path.mkdir(), id="folder"),
        pytest.param(lambda path: path.symlink_to("elsewhere.py"), id="link"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(cli, loader, make):
    make(loader)
    before = loader.lstat().st_mtime_ns
    done = cli("comfyui", "install", loader.parents[1])
    assert (done.code, done.out, loader.lstat().st_mtime_ns, list(loader.parent.iterdir())) == (1, "", before, [loader])
    assert f"{loader} was not written by tileway" in done.err


def test_installing_needs_no_torch_and_the_loader_names_the_python_that_lacks_tileway(loader):
    command = [sys.executable, "-c", INSTALL_WITHOUT_TORCH, loader.parents[1], loader]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == f"wrote {loader}\n"
    assert f"ImportError: tileway must be installed for ComfyUI's Python, {sys.executable}" in done.stderr
