"""The engine's `cubin` route on Hopper: wgmma and TMA."""

from functools import partial

from tileway.ops.block_sparse import cubin, mask_kernels, padding
from tileway.ops.block_sparse.schedule import Entry
from tileway.ops.block_sparse.sm90.schedule import SELECT, TRIO_FORWARD, prepare, prepare_full_forward
from tileway.ops.block_sparse.sm90.trios import MATCH

PACK = "sm90/block_sparse/int8_pack"
FORWARD = Entry("sm90/block_sparse/forward", "sparse_forward", prepare_full_forward)
INT8_FORWARD = Entry("sm90/block_sparse/int8_forward", "int8_forward", prepare, PACK)
DQ = Entry("sm90/block_sparse/dq", "sparse_dq", prepare)
DKDV = Entry("sm90/block_sparse/dkdv", "sparse_dkdv", prepare)
CUBINS = (
    *mask_kernels.CUBINS,
    MATCH,
    SELECT,
    FORWARD.cubin,
    TRIO_FORWARD.cubin,
    DQ.cubin,
    DKDV.cubin,
    PACK,
    INT8_FORWARD.cubin,
)

prepare_pack = mask_kernels.prepare_pack
prepare_forward = padding.forward(partial(cubin.prepare_forward, FORWARD, INT8_FORWARD))
prepare_backward = padding.backward(partial(cubin.prepare_backward, DQ, DKDV))
