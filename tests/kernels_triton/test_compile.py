"""Every kernel compiles for every chip. This needs no GPU, but a process without the interpreter.

A chip takes minutes, so only `--all-chips` (`make triton-chips`) takes them all. Otherwise every kernel is compiled for
SM80, which has the least shared memory, and the dense forward also for SM100, which alone has tensor memory.
"""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from support.files import files

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# Only a kernel that is launched has options, such as `do_not_specialize`.
ENTRY_POINT = re.compile(r"^@triton\.jit\(.*?^def (\w+)", re.MULTILINE | re.DOTALL)
# The most shared memory that a block may have. Code for SM80 also stands for SM86 and SM89, which have the least.
SHARED_KIB = {80: 99, 90: 227, 100: 227, 120: 99}


def pytest_generate_tests(metafunc):
    if "capability" in metafunc.fixturenames:
        metafunc.parametrize("capability", SHARED_KIB if metafunc.config.getoption("all_chips") else [80])


@pytest.fixture
def kernels(capability):
    return compiled(capability)


@cache
def compiled(capability, *launchers):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.triton_target", str(capability), *launchers]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def test_every_kernel_fits_the_shared_memory(kernels, capability):
    from tileway import kernels_triton

    sources = files(Path(kernels_triton.__file__).parent, "**/*.py")
    launched = {name for source in sources for name in ENTRY_POINT.findall(source.read_text())}
    assert len(launched) > 20
    assert {kernel["name"] for kernel in kernels} == launched
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[capability] * 1024] == []


def test_other_shapes_compile_nothing(kernels):
    assert [kernel["name"] for kernel in kernels if kernel["is_repeat"]] == []


def test_attention_prefetches_its_rows(kernels):
    names = {kernel["name"] for kernel in kernels if kernel["prefetches"]}
    assert names >= {"sparse_forward", "sparse_dq", "sparse_dkdv", "summarised_forward", "decode_attention"}


def test_decoding_prefetches_padded_heads_too():
    assert all(kernel["prefetches"] for kernel in compiled(80) if kernel["name"] == "decode_attention")


def test_the_kernels_fit_the_tensor_memory(pytestconfig):
    kernels = compiled(100) if pytestconfig.getoption("all_chips") else compiled(100, "attention")
    assert 0 < max(kernel["tensor_memory"] for kernel in kernels) <= 512  # columns


def test_qat_arithmetic_is_neither_fused_nor_flushed(kernels):
    """Bitwise equality rests on the first, and the rounding of the weights on the second."""
    assert [kernel for kernel in kernels if kernel["name"].startswith("qat") and kernel["loose_arithmetic"]] == []
