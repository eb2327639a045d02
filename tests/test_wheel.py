"""The sdist and the wheel that is built from it, as a user gets them."""

import hashlib
import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tarfile
from email import message_from_bytes
from itertools import product
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

import tileway
from support.compiler import COMPILER, needs_compiler
from support.files import ROOT, files
from tileway.cli.arguments import operations
from tileway.routing.devices import Chip
from tileway.runtime import manifest

pytest.importorskip("hatchling")
pytestmark = [pytest.mark.slow, needs_compiler]

DIST_INFO = f"tileway-{tileway.__version__}.dist-info"
FIRST_CALL = """
import torch, tileway
q = torch.randn(1, 256, 2, 64, device="cuda" if torch.cuda.is_available() else "cpu").bfloat16()
out = tileway.vsa(q, q, q, grid=(4, 8, 8), sparsity=0.5)
assert out.shape == q.shape and out.isfinite().all()
print(tileway.__file__)
"""


def python(*args, cwd, env=None, status=0):
    done = subprocess.run([sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def modules(package):
    """Every Python file of the package, also those behind its two links."""
    walk = os.walk(package, followlinks=True)
    return {Path(top, name).relative_to(package) for top, _, names in walk for name in names if name.endswith(".py")}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """The unpacked sdist."""
    folder = tmp_path_factory.mktemp("sdist")
    python("-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    source = shutil.copytree(sdist, tmp_path_factory.mktemp("wheel") / "source")
    if (ROOT / ".cache/cubins").is_dir():  # keyed by content, so it cannot hide a file that the sdist lacks
        shutil.copytree(ROOT / ".cache/cubins", source / ".cache/cubins")
    python("-m", "hatchling", "build", "-t", "wheel", cwd=source, env={**os.environ, "PYTHONPATH": str(COMPILER)})
    (file,) = source.glob("dist/*.whl")
    return file


@pytest.fixture(scope="module")
def site(wheel):
    """The unpacked wheel."""
    with ZipFile(wheel) as archive:
        archive.extractall(wheel.parent / "site")
    return wheel.parent / "site"


def test_the_sdist_holds_sources_and_no_build_products(sdist):
    assert modules(sdist / "src/tileway") == modules(ROOT / "src/tileway")
    for file in ("tests/conftest.py", "LICENSE", "CHANGELOG.md"):
        assert (sdist / file).is_file()
    assert not [path for path in sdist.rglob("*") if path.is_symlink() or path.suffix in (".cubin", ".pyc")]


def test_one_small_wheel_serves_every_python(wheel):
    *_, tags = parse_wheel_filename(wheel.name)
    assert {str(tag) for tag in tags} == {f"py3-none-manylinux_2_28_{platform.machine()}"}
    assert wheel.stat().st_size < 25e6


def test_the_wheel_holds_one_package_and_no_host_code(site):
    assert {path.name for path in site.iterdir()} == {"tileway", DIST_INFO}
    assert modules(site / "tileway") == modules(ROOT / "src/tileway")
    assert (site / "tileway/py.typed").is_file()
    assert not list(site.rglob("*.so*"))
    assert "tileway = tileway.cli:main" in (site / DIST_INFO / "entry_points.txt").read_text()


def test_every_listed_kernel_is_there_with_its_checksum(site):
    listed, cubins = runpy.run_path(str(ROOT / "build/kernels.py")), site / "tileway/cubins"
    entries = json.loads((cubins / "manifest.json").read_text())["cubins"]
    assert {(entry["name"], entry["arch"]) for entry in entries} == {
        (str(source.with_suffix("")), arch)
        for source in map(Path, listed["SOURCES"])
        for arch in listed["ARCHS"][source.parts[0]]
    }
    assert {entry["file"]: entry["sha256"] for entry in entries} == {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files(cubins, "*.cubin")
    }


def test_a_route_reaches_every_cubin(site, monkeypatch):
    monkeypatch.setattr(manifest, "DIRECTORY", site / "tileway/cubins")
    routes, reached = [route for operation in operations() for route in operation.routes], set()
    for arch, capabilities in manifest.CHIPS.items():
        for route, capability in product(routes, capabilities):
            needed = [manifest.find(name, capability) for name in route.on(Chip(arch, capability)).cubins]
            if all(needed):  # Otherwise the route does not run on this chip.
                reached.update(needed)
    assert reached
    assert [entry.file for entry in manifest.entries() if entry not in reached] == []


def test_the_wheel_carries_its_licence(site):
    metadata = message_from_bytes((site / DIST_INFO / "METADATA").read_bytes())
    assert metadata["License-Expression"] == "Apache-2.0"
    assert "Version 2.0, January 2004" in (site / DIST_INFO / "licenses/LICENSE").read_text()


def test_the_changelog_begins_with_this_version(sdist):
    assert (sdist / "CHANGELOG.md").read_text().split("\n## ")[1].startswith(f"{tileway.__version__}\n")


def test_dependencies_have_floors_and_leave_triton_and_cuda_alone(site):
    metadata = message_from_bytes((site / DIST_INFO / "METADATA").read_bytes())
    requirements = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    assert Requirement("torch>=2.8") in requirements
    assert metadata["Requires-Python"] == ">=3.10"
    for requirement in requirements:
        assert [clause.operator for clause in requirement.specifier] == [">="], requirement
        assert not requirement.name.startswith(("triton", "nvidia", "cuda"))


def test_the_wheel_runs_outside_the_checkout(site, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    assert python("-c", FIRST_CALL, cwd=tmp_path, env=env).stdout.strip() == str(site / "tileway/__init__.py")
    cubins = json.loads(python("-m", "tileway", "info", "--json", cwd=tmp_path, env=env).stdout)["cubins"]
    assert [cubin["ok"] for cubin in cubins] == [True] * len(files(site, "**/*.cubin"))


def test_a_checkout_without_links_is_refused(sdist, tmp_path):
    source = shutil.copytree(sdist, tmp_path / "source")
    shutil.rmtree(source / "src/tileway/cli")
    (source / "src/tileway/cli").write_text("../../cli")
    assert "core.symlinks" in python("-m", "hatchling", "build", "-t", "wheel", cwd=source, status=1).stderr
