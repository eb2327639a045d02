"""The engine's `cubin` route on every chip but Hopper, where it is `cubin_portable`: `mma.sync` and `cp.async`."""

from functools import partial

from tileway.ops.block_sparse import cubin, mask_kernels, padding
from tileway.ops.block_sparse.portable import schedule
from tileway.ops.block_sparse.schedule import Entry

PACK = "portable/block_sparse/int8_pack"
FORWARD = Entry("portable/block_sparse/forward", "portable_forward", schedule.prepare_forward)
INT8_FORWARD = Entry("portable/block_sparse/int8_forward", "portable_int8_forward", schedule.prepare, PACK)
DQ = Entry("portable/block_sparse/dq", "portable_dq", schedule.prepare)
DKDV = Entry("portable/block_sparse/dkdv", "portable_dkdv", schedule.prepare)
CUBINS = (*mask_kernels.CUBINS, FORWARD.cubin, DQ.cubin, DKDV.cubin, PACK, INT8_FORWARD.cubin)

prepare_pack = mask_kernels.prepare_pack
prepare_forward = padding.forward(partial(cubin.prepare_forward, FORWARD, INT8_FORWARD))
prepare_backward = padding.backward(partial(cubin.prepare_backward, DQ, DKDV))
