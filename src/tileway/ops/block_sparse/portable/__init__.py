"""The engine's `cubin` route on every chip but Hopper, where it is `cubin_portable`: `mma.sync` and `cp.async`."""

from functools import partial

from tileway.ops.block_sparse import cubin, mask_kernels, padding
from tileway.ops.block_sparse.portable.schedule import prepare, prepare_wide_or_narrow
from tileway.ops.block_sparse.schedule import Entry

PACK = "portable/block_sparse/int8_pack"
FORWARD = Entry("portable/block_sparse/forward", "portable_forward", prepare_wide_or_narrow)
INT8_FORWARD = Entry("portable/block_sparse/int8_forward", "portable_int8_forward", prepare, PACK)
DQ = Entry("portable/block_sparse/dq", "portable_dq", prepare)
DKDV = Entry("portable/block_sparse/dkdv", "portable_dkdv", prepare)
CUBINS = (*mask_kernels.CUBINS, FORWARD.cubin, DQ.cubin, DKDV.cubin, PACK, INT8_FORWARD.cubin)

prepare_pack = mask_kernels.prepare_pack
prepare_forward = padding.forward(partial(cubin.prepare_forward, FORWARD, INT8_FORWARD))
prepare_backward = padding.backward(partial(cubin.prepare_backward, DQ, DKDV))
