"""The engine's `cubin` route on every chip but Hopper, where it is `cubin_portable`: `mma.sync` and `cp.async`."""

from functools import partial

from tileway.ops.block_sparse import cubin, mask_kernels, padding
from tileway.ops.block_sparse.portable.schedule import prepare, prepare_wide_or_narrow
from tileway.ops.block_sparse.schedule import Entry

FORWARD = Entry("portable/block_sparse/forward", "portable_forward", prepare_wide_or_narrow)
DQ = Entry("portable/block_sparse/dq", "portable_dq", prepare)
DKDV = Entry("portable/block_sparse/dkdv", "portable_dkdv", prepare)
CUBINS = (*mask_kernels.CUBINS, FORWARD.cubin, DQ.cubin, DKDV.cubin)

prepare_pack = mask_kernels.prepare_pack
prepare_forward = padding.forward(partial(cubin.prepare_forward, FORWARD))
prepare_backward = padding.backward(partial(cubin.prepare_backward, DQ, DKDV))
