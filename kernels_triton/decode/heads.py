"""Heads of any multiple of 8 channels, read in place by a kernel that is compiled for the next power of two.

Triton vectorises an access only if it can prove that the addresses are aligned and that the mask is the same across a
vector. Of an integer argument it notes only whether 16 divides it, so a multiple of 8 has to be rebuilt as a product.
"""

import triton
import triton.language as tl
from torch import Tensor

from tileway.kernels_triton.common.rows import element_addresses

NARROWEST = 64


def padded(dim: int) -> int:
    """Returns how many channels the kernel for this head size has."""
    return max(NARROWEST, 1 << (dim - 1).bit_length())


def grain(dim: int, element_size: int) -> int:
    """Returns how many channels of the cache one load can take, or 0 if the head fills its kernel and needs no mask."""
    if dim == padded(dim):
        return 0
    return 16 if element_size == 1 and dim % 16 == 0 else 8


def pack(x: Tensor, steps: tuple[int, ...], grain: int) -> tuple[Tensor | int, ...]:
    """Returns `x` followed by its `launch.steps`, for `head_addresses`.

    With a grain of 8, contiguous heads that start on multiples of 8 get only their three outer steps, doubled. These
    are multiples of 16, so one compilation serves all such head sizes.
    """
    batch, token, head, channel = steps
    if grain == 8 and channel == 1 and (batch | token | head) % 8 == 0:
        return x, 2 * batch, 2 * token, 2 * head
    return x, *steps


@triton.jit
def head_addresses(x, batch, token, head, channel):
    """Addresses a tensor that `pack` has packed. The indices broadcast."""
    if len(x) == 4:
        halved = x[0], x[1] // 16 * 8, x[2] // 16 * 8, x[3] // 16 * 8, 1
        ptrs = element_addresses(halved, batch, token, head, channel)
    else:
        ptrs = element_addresses(x, batch, token, head, channel)
    return ptrs


@triton.jit
def channel_mask(dim, DIM: tl.constexpr, GRAIN: tl.constexpr):
    """Returns which of `[1, DIM]` channels a head has. With no grain it is a constant, which the compiler removes."""
    if GRAIN:
        mask = tl.arange(0, DIM)[None, :] < dim // GRAIN * GRAIN
    else:
        mask = tl.full((1, DIM), True, tl.int1)
    return mask
