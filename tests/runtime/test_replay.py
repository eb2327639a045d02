import ctypes
import random

import pytest
import torch

from tileway.runtime.kernel import Kernel
from tileway.runtime.manifest import CubinError
from tileway.runtime.replay import Divisor, Replay, Scalars, Strides

MOST = 2**31 - 1


def test_a_divisor_divides_every_31_bit_number():
    draw = random.Random(0)
    near_powers = [2**bits + step for bits in range(8, 31) for step in (-1, 0, 1)]
    for value in (*range(1, 200), *near_powers, *(draw.randint(1, MOST) for _ in range(200)), MOST):
        divisor, top = Divisor.of(value), MOST // value * value
        numbers = [0, value - 1, value, top - 1, top, MOST, draw.randint(0, MOST)]
        assert [x * divisor.factor >> divisor.shift for x in numbers] == [x // value for x in numbers], value


def test_scalars_and_strides_keep_64_bits():
    x = torch.empty_strided((2, 3, 4, 8), (2**33, 8, 24, 2**34), dtype=torch.int64, device="meta")
    strides, scalars = Strides.of(x), Scalars.of(x)
    assert (strides.batch, strides.token, strides.head, scalars.stride) == x.stride()
    assert Scalars.of(torch.tensor(1.0)).stride == Scalars.of(None).stride == 0


def test_other_parameters_than_the_cubins_are_refused():
    stale = Kernel(ctypes.c_void_p(), device=0, threads=32, shared=0, param_sizes=(8,))
    with pytest.raises(CubinError, match="build the kernels again"):
        Replay(stale, 1, 1, Strides())
