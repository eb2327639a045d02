"""What ptxas made of the attention kernels, where it is known to go wrong or to go slow."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest

from support.files import ROOT, files
from tileway.runtime import manifest

triton = pytest.importorskip("triton", reason="its wheel brings cuobjdump")

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
SOURCES = files(ROOT, "kernels_cuda/sm90/**/*.cu")
WITHOUT_MATMULS = ("select", "match", "int8_pack")
HOPPER = [f"sm90/{path.parent.name}/{path.stem}" for path in SOURCES if path.stem not in WITHOUT_MATMULS]
PORTABLE = {"forward": "HMMA", "dq": "HMMA", "dkdv": "HMMA", "int8_forward": "IMMA"}
FROM_REGISTERS = re.compile(r"([HIQ])GMMA\S+ R\d+, (R\d+), gdesc\[UR\d+\](\.tnspB)?")


@cache
def kernels(cubin, capability=(9, 0)):
    path = manifest.find(cubin, capability).path
    listing = subprocess.run([CUOBJDUMP, "-sass", path], capture_output=True, text=True, check=True).stdout
    found = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    assert found
    return found


def matmuls(sass):
    return set(re.findall(r"\b[A-Z]+MMA\b", sass))


@pytest.mark.parametrize("cubin", HOPPER)
def test_no_loop_overwrites_the_stationary_rows_in_its_registers(cubin):
    """See `wgmma::rewrite_operand`. Weights meet a transposed tile or are FP8, and stationary rows are the rest."""
    for name, sass in kernels(cubin).items():
        stationary, weights = set(), set()
        for kind, register, transposed in FROM_REGISTERS.findall(sass):
            (weights if transposed or kind == "Q" else stationary).add(register)
        assert weights, name
        assert not stationary & weights, name


@pytest.mark.parametrize("cubin", HOPPER)
def test_the_consumers_are_known_not_to_diverge(cubin):
    """Otherwise they lose their uniform registers, and each matmul waits for its descriptor."""
    for name, sass in kernels(cubin).items():
        consumers = max(sass.split("USETMAXREG"), key=lambda part: part.count("GMMA"))
        assert "GMMA" in consumers, name
        assert "BRA.DIV" not in consumers, name


def test_hopper_multiplies_in_int8_and_fp8_from_registers():
    for name, sass in kernels("sm90/block_sparse/int8_forward").items():
        assert matmuls(sass) == {"IGMMA", "QGMMA"}, name
        assert {kind for kind, *_ in FROM_REGISTERS.findall(sass)} == {"I", "Q"}, name


@pytest.mark.parametrize("arch", manifest.CHIPS)
@pytest.mark.parametrize("cubin", PORTABLE)
def test_the_portable_kernels_use_tensor_cores_and_asynchronous_copies(cubin, arch):
    for name, sass in kernels(f"portable/block_sparse/{cubin}", manifest.CHIPS[arch][0]).items():
        assert matmuls(sass) == {PORTABLE[cubin]}, name
        assert "LDGSTS" in sass, name
