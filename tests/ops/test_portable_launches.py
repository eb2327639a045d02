"""The block-sparse engine's portable kernels, on a fake driver: which chips launch them, and what a refusal costs."""

import pytest

import tileway
from support.fake_driver import NO_BINARY_FOR_GPU, fake_gpu
from support.operations import WITH_PRECISION, in_int8
from support.routes import ROUTES
from tileway.routing import toolchain
from tileway.runtime import manifest

trained = pytest.mark.parametrize("draw", ["vsa", "block_sparse_attention", "window_attention"], indirect=True)
with_precision = pytest.mark.parametrize("draw", WITH_PRECISION, indirect=True)

# The most shared memory that a block may have, in KiB.
SHARED = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (10, 0): 227, (10, 3): 227, (12, 0): 99, (12, 1): 99}
OTHER_CHIPS = [chip for chips in manifest.CHIPS.values() for chip in chips if chip != (9, 0)]


@pytest.fixture
def sample(draw):
    return draw().moved("cpu")


def explained(sample):
    return tileway.explain(sample.function, **sample.inputs, **sample.options)


def cubins_of(launches):
    cubin_of = {kernel: entry.name for entry in manifest.entries() for kernel in manifest.kernels(entry.name)}
    return {cubin_of[launch.kernel] for launch in launches}


def assert_portable(launches):
    cubins = cubins_of(launches)
    assert {cubin.partition("/")[0] for cubin in cubins} == {"portable"}
    assert cubins >= {f"portable/block_sparse/{name}" for name in ("forward", "dq", "dkdv")}


def assert_portable_in_int8(launches):
    kernels = [launch.kernel.rsplit("_", 2)[0] for launch in launches[-3:]]
    assert kernels == [f"portable_int8_forward{end}" for end in ("_statistics", "_pack", "")]
    assert {cubin.partition("/")[0] for cubin in cubins_of(launches)} == {"portable"}


def refuse(driver, cubin):
    """The driver loads this cubin, and refuses its kernels once they are asked for on a device."""
    kernels, get_function = manifest.kernels(cubin), driver.cuKernelGetFunction

    def choosy(function, handle):
        return NO_BINARY_FOR_GPU if driver.handles[handle.value].name in kernels else get_function(function, handle)

    driver.cuKernelGetFunction = choosy


@trained
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("capability", OTHER_CHIPS, ids=str)
def test_other_chips_train_on_portable_cubins_without_triton(sample, capability, dim, monkeypatch):
    sample = sample.mapped(lambda x: x.new_zeros(*x.shape[:-1], dim))
    monkeypatch.setattr(toolchain, "find_spec", lambda _: None)
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    with fake_gpu(capability) as driver:
        decision = explained(sample)
        sample.results()
    assert "triton" in decision.refused
    assert {each.route for each in (decision, *decision.stages)} == {"cubin"}
    assert_portable(driver.launches)
    assert max(launch.shared for launch in driver.launches) <= SHARED[capability] << 10
    assert any("narrow" in launch.kernel for launch in driver.launches) == (dim == 128 and SHARED[capability] == 99)


@trained
def test_hopper_launches_them_only_when_they_are_forced(sample):
    with fake_gpu() as driver:
        sample.results()
        default, driver.launches = driver.launches, []
        with tileway.use_route("cubin_portable"):
            sample.results()
    assert "sm90/block_sparse/forward" in cubins_of(default)
    assert_portable(driver.launches)


@trained
@pytest.mark.parametrize("kernel", ["forward", "dq", "dkdv"])
def test_a_refused_hopper_kernel_leads_to_the_portable_ones(sample, kernel):
    with fake_gpu() as driver:
        refuse(driver, f"sm90/block_sparse/{kernel}")
        with pytest.warns(tileway.RouteWarning, match=f"falls back to cubin_portable: .* sm90/block_sparse/{kernel}"):
            sample.results()
    assert_portable(driver.launches)


@trained
@pytest.mark.parametrize("kernel", ["forward", "dq", "dkdv"])
def test_a_refused_portable_kernel_leads_to_the_next_route_before_any_launch(sample, kernel):
    refusal = f"the driver cannot load portable/block_sparse/{kernel} on sm80"
    with fake_gpu((8, 0)) as driver:
        refuse(driver, f"portable/block_sparse/{kernel}")
        decision = explained(sample)
        with tileway.use_route("cubin"), pytest.raises(tileway.RouteError, match=refusal):
            sample()
    assert decision.route == ("triton" if "triton" in ROUTES else "reference")
    assert [refusal in decision.refused[route][0] for route in ("cubin", "cubin_portable")] == [True, True]
    assert driver.launches == []


@with_precision
@pytest.mark.parametrize("capability", OTHER_CHIPS, ids=str)
def test_other_chips_pack_their_values_in_int8(sample, capability):
    with fake_gpu(capability) as driver, tileway.use_route("cubin"):
        in_int8(sample)()
    assert_portable_in_int8(driver.launches)


@with_precision
def test_hopper_packs_its_values_in_int8_for_the_portable_kernel(sample):
    with fake_gpu() as driver, tileway.use_route("cubin_portable"):
        in_int8(sample)()
    assert_portable_in_int8(driver.launches)


@with_precision
def test_a_refused_8_bit_hopper_kernel_leads_to_the_portable_one(sample):
    with fake_gpu() as driver:
        refuse(driver, "sm90/block_sparse/int8_forward")
        with pytest.warns(
            tileway.RouteWarning, match="falls back to cubin_portable: .* sm90/block_sparse/int8_forward"
        ):
            in_int8(sample)()
    assert_portable_in_int8(driver.launches)


@trained
def test_a_chip_without_cubins_is_told_so(sample):
    with fake_gpu((11, 0)):
        decision = explained(sample)
    assert decision.route in ("triton", "reference")
    assert "is built for sm110" in decision.refused["cubin"][0]
