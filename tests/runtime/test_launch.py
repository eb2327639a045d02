"""The launcher, on a fake driver."""

import random
import struct

import pytest
import torch

from support.fake_driver import fake_gpu, kernels_of
from tileway.runtime import manifest
from tileway.runtime.kernel import kernel
from tileway.runtime.launch import PER_CALL, Launch, divisor, rows, scalars

MOST = 2**31 - 1
CPU = torch.device("cpu")
TILES = {
    "tokens": None,
    "counts": 8,
    "sizes": PER_CALL,
    "columns": 2**40,
    "tiles": 1,
    "volume": 2,
    "heads": 3,
    "dim": 4,
}


@pytest.fixture
def driver():
    with fake_gpu() as fake:
        yield fake


def prepared(**fields):
    return Launch(kernel("portable/tiles/mean_backward", "tile_mean_backward_bf16", CPU), 7, **fields)


def test_a_divisor_divides_every_31_bit_number():
    draw = random.Random(0)
    near_powers = [2**bits + step for bits in range(8, 31) for step in (-1, 0, 1)]
    for value in (*range(1, 200), *near_powers, *(draw.randint(1, MOST) for _ in range(200)), MOST):
        (_, factor, shift), top = divisor(value), MOST // value * value
        numbers = [0, value - 1, value, top - 1, top, MOST, draw.randint(0, MOST)]
        assert factor < 2**32
        assert [x * factor >> shift for x in numbers] == [x // value for x in numbers], value


def test_scalars_read_along_the_last_axis():
    assert scalars(torch.empty_strided((2, 8), (1, 2**34), dtype=torch.int64, device="meta")) == (2**34, 1)
    assert scalars(torch.tensor(1.0))[0] == scalars(None)[0] == 0


def test_a_call_gives_its_values_in_the_order_of_writing(driver):
    x = torch.empty_strided((2, 3, 4, 8), (2**33, 8, 24, 1), device="meta")
    launch = prepared(dx=rows(x), tiles=TILES, d_mean=PER_CALL)
    for address in (2**47, 16):
        launch(address, 11, 12, 13, 14, 15)
        expected = struct.pack("3Qq4iQ3qQ3q", 0, 8, 11, 2**40, 1, 2, 3, 4, 12, 13, 14, 15, address, 2**33, 8, 24)
        assert driver.launches.pop() == ("tile_mean_backward_bf16", 7, 128, 0, False, expected)


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"tiles": TILES, "d_mean": None}, TypeError, "dx.data.* must be given"),
        ({"tiles": TILES | {"depth": 1}, "d_mean": None, "dx": None}, TypeError, "no parameter tiles.depth"),
        ({"tiles": TILES, "d_mean": None, "dx": (1, 2, 3)}, ValueError, "shorter"),
        ({"tiles": TILES | {"dim": 2**31}, "d_mean": None, "dx": None}, struct.error, "format"),
    ],
)
def test_every_field_must_be_given_and_fit(fields, error, message):
    with pytest.raises(error, match=message):
        prepared(**fields)


def test_the_manifest_has_the_sizes_of_every_kernels_parameters():
    entries = manifest.entries()
    assert len(entries) > 50
    for entry in entries:
        sizes = {tuple(found.sizes) for found in kernels_of(entry.read()).values() if found.sizes}
        assert sizes == {manifest.parameters(entry.name).sizes}, entry
