"""The engine's `cubin` route on Hopper."""

from tileway.ops.block_sparse import mask_kernels
from tileway.ops.block_sparse.mask_kernels import prepare_pack
from tileway.ops.block_sparse.sm90.attention import DKDV, DQ, FORWARD, prepare_backward, prepare_forward
from tileway.ops.block_sparse.sm90.schedule import SELECT

CUBINS = (*mask_kernels.CUBINS, SELECT, FORWARD.cubin, DQ.cubin, DKDV.cubin)

__all__ = ["CUBINS", "prepare_backward", "prepare_forward", "prepare_pack"]
