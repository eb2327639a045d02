import ctypes

import pytest
import torch

from support.routes import DEVICE
from tileway.runtime import driver, kernel
from tileway.runtime.manifest import CubinError


def test_rows_hold_the_address_and_64_bit_strides():
    rows = kernel.Rows.of(torch.empty_strided((2, 3, 4, 8), (2**33, 8, 24, 1), device="meta"))
    assert (rows.batch, rows.token, rows.head) == (2**33, 8, 24)
    x = torch.empty(2, 3, 4, 8)[1:]
    assert (kernel.Rows.of(x).data, kernel.Rows.of(None).data) == (x.data_ptr(), None)


def test_a_launch_with_other_parameters_than_the_cubins_is_refused():
    stale = kernel.Kernel(ctypes.c_void_p(), device=0, threads=32, shared=0, param_sizes=(8,))
    with pytest.raises(CubinError, match="build the kernels again"):
        stale.launch(1, kernel.Rows())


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
