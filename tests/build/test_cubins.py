"""The build script, run as its users run it, with the real compiler on a tree of toy kernels."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest

from support.compiler import COMPILER, needs_compiler
from support.files import ROOT

BUILD = ROOT / "build"

pytestmark = needs_compiler

FILL = 'extern "C" __global__ void fill(int* out) { *out = VALUE; }\n'
# The packing moves `b` and leaves the size as it is, so only the assertion of an offset can notice.
MISREAD = """
#pragma pack(4)
struct Pair { int a; float* b; };
#pragma pack()
struct Params { Pair pair; float* c; };
extern "C" __global__ void misread(Params p) { *p.c = *p.pair.b; }
"""
SPILLS = """
extern "C" __global__ void __maxnreg__(24) crowded(volatile float* data) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
}
"""
SETMAXNREG_IGNORED = """
extern "C" __global__ void unbounded(int* out) { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); *out = 1; }
"""
WGMMA_SERIALIZED = """
extern "C" __global__ void hasty(float* out, size_t a, size_t b, int steps) {
  float d[4] = {};
  for (int step = 0; step < steps; ++step) {
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
    asm volatile("wgmma.commit_group.sync.aligned;");
    d[0] *= out[step];  // before the wait
    asm volatile("wgmma.wait_group.sync.aligned 0;");
  }
  *out = d[0] + d[1] + d[2] + d[3];
}
"""


class Tree:
    """A checkout that holds the build script, its compiler, and whatever kernels a test writes."""

    def __init__(self, root):
        self.root, self.cubins = root, root / "src/tileway/cubins"
        shutil.copytree(BUILD, root / "build", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", root)
        self.compiler = root / ".cache/compiler"
        self.compiler.parent.mkdir()
        self.compiler.symlink_to(COMPILER)

    def write(self, path, text):
        file = self.root / "kernels_cuda" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def list(self, *sources):
        (self.root / "build/kernels.py").write_text(f"{(BUILD / 'kernels.py').read_text()}\nSOURCES = {sources}\n")

    def run(self, *args, packages="", fails=False):
        """Runs the script with no program on PATH, and no packages but those in the folder `packages`."""
        command = [sys.executable, "-B", "-S", self.root / "build/cubins.py", *args]
        env = {"PATH": str(self.root), "PYTHONPATH": str(packages)}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == int(fails), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    def checksums(self):
        """By file, having checked that the manifest describes exactly what is in the folder."""
        manifest = json.loads((self.cubins / "manifest.json").read_text())
        found = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in self.cubins.glob("*.cubin")}
        assert {entry["file"]: entry["sha256"] for entry in manifest["cubins"]} == found
        return found


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path / "a checkout")
    tree.write("include/value.cuh", "#define VALUE 1\n")
    tree.write("sm90/beside.cuh", '#include "value.cuh"\n')
    tree.write("sm90/fill.cu", f'#include "beside.cuh"\n{FILL}')
    tree.list("sm90/fill.cu")
    return tree


def test_the_folder_decides_the_chips(tree):
    tree.write("portable/anywhere.cu", f"#include <value.cuh>\n{FILL}")
    tree.list("portable/anywhere.cu", "sm90/fill.cu")
    assert tree.run("--verbose").count("registers  fill") == 5
    manifest = json.loads((tree.cubins / "manifest.json").read_text())
    assert (manifest["version"], manifest["cuda"]) == (1, "12.9")
    assert manifest["kernels"] == {"portable/anywhere": ["fill"], "sm90/fill": ["fill"]}
    assert [(entry["name"], entry["arch"]) for entry in manifest["cubins"]] == [
        *[("portable/anywhere", arch) for arch in ("sm80", "sm90a", "sm100", "sm120")],
        ("sm90/fill", "sm90a"),
    ]
    assert len({tree.checksums()[entry["file"]] for entry in manifest["cubins"][:4]}) == 4  # other code for each chip


def test_the_cache_follows_content(tree):
    assert "1 compiled" in tree.run()
    before = tree.checksums()
    tree.write("include/unrelated.cuh", "#define OTHER 1\n")
    (tree.cubins / "sm90-fill.sm90a.cubin").write_bytes(b"damaged")
    assert "0 compiled, 1 cached" in tree.run()
    assert tree.checksums() == before
    tree.write("include/value.cuh", "#define VALUE 2\n")  # reached only through another header
    assert "1 compiled" in tree.run()
    assert tree.checksums() != before
    assert "1 compiled" in tree.run("--lineinfo")


def test_a_named_build_keeps_the_listed_cubins_and_drops_the_rest(tree):
    tree.run()
    tree.write("sm90/second.cu", f"#define VALUE 2\n{FILL}")
    tree.list("sm90/fill.cu", "sm90/second.cu")
    assert "1 compiled, 0 cached" in tree.run("sm90/second")
    assert set(tree.checksums()) == {"sm90-fill.sm90a.cubin", "sm90-second.sm90a.cubin"}
    assert set(json.loads((tree.cubins / "manifest.json").read_text())["kernels"]) == {"sm90/fill", "sm90/second"}
    tree.list("sm90/second.cu")
    tree.run()
    assert set(tree.checksums()) == {"sm90-second.sm90a.cubin"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param(SPILLS, "crowded spills registers", id="spill"),
        pytest.param(SETMAXNREG_IGNORED, "'setmaxnreg' ignored", id="setmaxnreg"),
        pytest.param(WGMMA_SERIALIZED, "serialized", id="wgmma"),
        pytest.param(FILL, '"VALUE" is undefined', id="syntax"),
        pytest.param(MISREAD, "static assertion failed", id="layout"),
        pytest.param(f"#if 0\n{FILL}#endif\n", "ptxas reported on no kernel", id="silence"),
    ],
)
def test_a_bad_kernel_fails_every_time_and_is_not_published(tree, source, message):
    tree.write("sm90/fill.cu", source)
    for _ in ("compiled", "cached"):
        assert message in tree.run(fails=True)
    assert not tree.cubins.exists()


@pytest.mark.parametrize(
    ("sources", "names", "message"),
    [
        (["sm90/fill.cu"], ["fil"], "The kernels are: sm90/fill"),
        (["sm90/absent.cu"], [], "but missing"),
        (["sm70/fill.cu"], [], "none of the folders portable, sm90"),
    ],
)
def test_mistakes_are_named(tree, sources, names, message):
    tree.list(*sources)
    assert message in tree.run(*names, fails=True)


def test_an_isolated_build_finds_the_compiler_among_its_packages(tree):
    tree.compiler.unlink()
    assert f"NVRTC 12.9 in {COMPILER.resolve()}" in tree.run(packages=COMPILER)


def test_the_nvrtc_that_torch_brings_is_not_taken_for_the_compiler(tree, tmp_path):
    tree.compiler.unlink()
    (tmp_path / "site/nvidia_cuda_nvrtc_cu12-12.8.93.dist-info").mkdir(parents=True)
    (tmp_path / "site/nvidia").symlink_to(COMPILER / "nvidia")
    assert "make setup" in tree.run(packages=tmp_path / "site", fails=True)
