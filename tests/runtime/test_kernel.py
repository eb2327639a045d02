import pytest
import torch

from support.routes import DEVICE
from tileway.runtime import driver, kernel
from tileway.runtime.manifest import CubinError


def test_no_driver_means_no_version(monkeypatch):
    def missing():
        raise OSError("libcuda.so.1: cannot open shared object file")

    monkeypatch.setattr(driver, "library", missing)
    assert driver.cuda_version() is None


@pytest.mark.gpu
def test_the_driver_serves_this_torch():
    assert driver.cuda_version()[0] >= int(torch.version.cuda.partition(".")[0])


@pytest.mark.gpu
def test_an_unknown_cubin_or_kernel_is_named():
    with pytest.raises(CubinError, match="no cubin named absent"):
        kernel.kernel("absent", "absent", DEVICE)
    with pytest.raises(driver.DriverError, match=r"cuLibraryGetKernel failed with CUDA error \d+: \w"):
        kernel.kernel("portable/tiles/mean", "absent", DEVICE)
