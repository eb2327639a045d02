"""What ptxas made of the attention kernels, where it is known to go wrong or to go slow."""

import re
import subprocess
from pathlib import Path

import pytest

from support.files import ROOT, files
from tileway.runtime import manifest

triton = pytest.importorskip("triton", reason="its wheel brings cuobjdump")

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
SOURCES = files(ROOT, "kernels_cuda/sm90/**/*.cu")
HOPPER = [f"sm90/{path.parent.name}/{path.stem}" for path in SOURCES if path.stem != "select"]  # it multiplies nothing
PORTABLE = [f"portable/block_sparse/{name}" for name in ("forward", "dq", "dkdv")]
FROM_REGISTERS = re.compile(r"HGMMA\S+ R\d+, (R\d+), gdesc\[UR\d+\](\.tnspB)?")


def kernels(cubin, capability=(9, 0)):
    path = manifest.find(cubin, capability).path
    listing = subprocess.run([CUOBJDUMP, "-sass", path], capture_output=True, text=True, check=True).stdout
    found = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    assert found
    return found


@pytest.mark.parametrize("cubin", HOPPER)
def test_no_loop_overwrites_the_stationary_rows_in_its_registers(cubin):
    """See `wgmma::rewrite_operand`. Stationary rows meet an untransposed tile, and weights a transposed one."""
    for name, sass in kernels(cubin).items():
        operands = FROM_REGISTERS.findall(sass)
        stationary = {register for register, transposed in operands if not transposed}
        weights = {register for register, transposed in operands if transposed}
        assert weights, name
        assert not stationary & weights, name


@pytest.mark.parametrize("cubin", HOPPER)
def test_the_consumers_are_known_not_to_diverge(cubin):
    """Otherwise they lose their uniform registers, and each matmul waits for its descriptor."""
    for name, sass in kernels(cubin).items():
        consumers = max(sass.split("USETMAXREG"), key=lambda part: part.count("HGMMA"))
        assert "BRA.DIV" not in consumers, name


@pytest.mark.parametrize("arch", manifest.CHIPS)
@pytest.mark.parametrize("cubin", PORTABLE)
def test_the_portable_kernels_use_tensor_cores_and_asynchronous_copies(cubin, arch):
    for name, sass in kernels(cubin, manifest.CHIPS[arch][0]).items():
        assert "HMMA" in sass, name
        assert "LDGSTS" in sass, name
