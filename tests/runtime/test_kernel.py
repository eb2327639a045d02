import re

import pytest
import torch

import tileway
from support.fake_driver import fake_gpu, kernels_of
from support.files import ROOT, files
from support.routes import DEVICE
from tileway.runtime import driver, kernel, manifest
from tileway.runtime.manifest import CubinError

MEAN = "portable/tiles/mean"
CHIPS = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]
# Add a function only if cuda.h of CUDA 12.0 declares it, as in the package nvidia-cuda-runtime-cu12 12.0.107.
IN_CUDA_12_0 = """
cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuDevicePrimaryCtxRetain cuDriverGetVersion cuFuncGetAttribute cuFuncSetAttribute
cuGetErrorString cuGraphRetainUserObject cuInit cuKernelGetFunction cuLaunchKernelEx cuLibraryGetKernel
cuLibraryLoadData cuMemAlloc_v2 cuMemFree_v2 cuMemcpyHtoDAsync_v2 cuStreamCreate cuStreamDestroy_v2
cuStreamGetCaptureInfo_v2 cuStreamSynchronize cuTensorMapEncodeTiled cuThreadExchangeStreamCaptureMode
cuUserObjectCreate
"""


def decode():
    q, cache = (torch.empty(1, tokens, 2, 64, dtype=torch.bfloat16) for tokens in (1, 9))
    return tileway.decode_attention(q, cache, cache)


def test_the_oldest_driver_has_every_function_that_is_called():
    sources = "\n".join(file.read_text() for file in files(ROOT, "src/tileway/runtime/*.py"))
    assert set(re.findall(r"\bcu[A-Z][a-z]\w+", sources)) == set(IN_CUDA_12_0.split())


def test_the_manifest_names_the_kernels_of_every_build():
    entries = manifest.entries()
    assert entries
    for entry in entries:
        built = {name for name, found in kernels_of(entry.read()).items() if found.sizes}
        assert set(manifest.kernels(entry.name)) == built, entry


@pytest.mark.parametrize("capability", CHIPS, ids=str)
def test_every_cubin_of_a_chip_passes_its_probe(capability):
    names = {entry.name for entry in manifest.entries() if capability == (9, 0) or entry.name.startswith("portable/")}
    assert MEAN in names
    with fake_gpu(capability) as fake:
        for name in names:
            kernel.probe(name, torch.device("cuda", 1))
    assert fake.loaded == [(manifest.kernels(name)[0], 1) for name in names]
    assert fake.contexts == fake.launches == []


def test_a_probe_finds_what_a_lazy_load_hides(monkeypatch):
    monkeypatch.setattr(manifest, "CHIPS", {"sm80": ((12, 0),)})
    with fake_gpu((12, 0)) as fake:
        kernel.load(MEAN, (12, 0))
        with pytest.raises(CubinError, match=f"cannot load {MEAN} on sm120: cuKernelGetFunction .* error 209"):
            kernel.probe(MEAN, torch.device("cuda", 0))
    assert fake.contexts == []


@pytest.mark.parametrize("function", ["cuInit", "cuLibraryLoadData", "cuDevicePrimaryCtxRetain", "cuLibraryGetKernel"])
def test_a_probe_reports_any_failure_of_the_driver(monkeypatch, function):
    with fake_gpu() as fake:
        monkeypatch.setattr(fake, function, lambda *_: 999)
        with pytest.raises(CubinError, match=f"{function} failed with CUDA error 999"):
            kernel.probe(MEAN, torch.device("cuda", 0))


@pytest.mark.parametrize("capability", [(8, 7), (10, 1), (11, 0)], ids=str)
def test_tegra_is_told_that_it_has_no_cubin(capability):
    refusal = "no cubin of portable/decode/attention is built for sm{}{}".format(*capability)
    with fake_gpu(capability), tileway.use_route("cubin"), pytest.raises(tileway.RouteError, match=refusal):
        decode()


@pytest.mark.parametrize(("version", "pdl"), [(12000, False), (12020, False), (12030, True), (13000, True)])
def test_drivers_from_525_launch_and_those_from_cuda_12_3_use_pdl(version, pdl):
    with fake_gpu(version=version) as fake:
        decode()
    assert [launch.pdl for launch in fake.launches] == [pdl]


def test_an_older_driver_is_told_what_it_needs():
    with fake_gpu(version=11080), tileway.use_route("cubin"), pytest.raises(tileway.RouteError, match="525 or newer"):
        decode()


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
        kernel.kernel(MEAN, "absent", DEVICE)


@pytest.mark.gpu
def test_the_real_driver_accepts_this_chips_code_and_refuses_anothers(monkeypatch):
    capability = torch.cuda.get_device_capability(DEVICE)
    kernel.probe(MEAN, DEVICE)
    monkeypatch.setattr(manifest, "CHIPS", {"sm90a" if capability[0] == 8 else "sm80": (capability,)})
    monkeypatch.setattr(kernel, "load", kernel.load.__wrapped__)  # so that the cache is neither read nor spoilt
    with pytest.raises(CubinError, match="the driver cannot load"):
        kernel.probe(MEAN, DEVICE)
