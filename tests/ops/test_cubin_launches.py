"""The `cubin` route's host code, on a fake driver: which kernels a call launches, and how."""

import pytest

import tileway
from support.fake_driver import fake_gpu
from support.operations import with_cubins


@with_cubins
def test_every_operation_reaches_its_kernels(sample):
    sample = sample.moved("cpu")
    with fake_gpu() as driver, tileway.use_route("cubin"):
        sample.results()
    assert driver.launches


@pytest.mark.parametrize("draw", ["vsa"], indirect=True)
def test_the_kernels_of_a_training_step(sample):
    with fake_gpu() as driver:
        sample.moved("cpu").results()
    attention = [launch for launch in driver.launches if launch.threads == 384]
    assert [launch.kernel.split("_")[1] for launch in attention] == ["forward", "forward", "dq", "dkdv", "dq", "dkdv"]
    assert {launch.shared for launch in attention} == {227 * 1024}
