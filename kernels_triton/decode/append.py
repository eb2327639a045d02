"""Writes the new tokens' keys and values into the cache, within the launch that attends to them.

A program writes every new key that it is about to read, so no program waits for another. Programs that share a key
write the same bytes.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.decode.cache import locate, store_cache
from tileway.kernels_triton.decode.heads import head_addresses

STEP = tl.constexpr(16)  # how many keys are written at a time


@triton.jit
def _load_new(x, batch, token, head, channels, mask):
    return tl.load(head_addresses(x, batch, token[:, None], head, channels[None, :]), mask=mask, other=0.0)


@triton.jit
def append(
    k,
    v,
    k_new,
    v_new,  # None if the values are part of the keys
    k_scale,
    v_scale,
    batch,
    kv_head,
    paging,  # what `locate` needs to know of the page table
    first_new,  # the position of token 0, which may be negative
    begin,
    end,
    is_channel,  # see `heads.channel_mask`
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,
    PAGED: tl.constexpr,
):
    """Writes the new keys among the positions from `begin` to `end`. On return, the whole program may read them."""
    channels = tl.arange(0, DIM)
    for first in tl.range(tl.maximum(begin, tl.maximum(first_new, 0)), end, STEP, num_stages=1):
        # Issue all loads before the first store, so that they are in flight together.
        key = first + tl.arange(0, STEP)
        token = key - first_new
        is_new = key < end
        keys = _load_new(k_new, batch, token, kv_head, channels, is_new[:, None] & is_channel)
        if EXTRA:
            extras = DIM + tl.arange(0, EXTRA)
            key_extras = _load_new(k_new, batch, token, kv_head, extras, is_new[:, None])
        if v_new is not None:
            values = _load_new(v_new, batch, token, kv_head, channels, is_new[:, None] & is_channel)
        page, slot, exists = locate(key, is_new, batch, *paging, PAGED)

        # Store the rows whose page exists.
        is_written = (is_new & exists)[:, None]
        store_cache(k, page, slot, kv_head, channels, is_written & is_channel, keys, k_scale)
        if EXTRA:
            store_cache(k, page, slot, kv_head, extras, is_written, key_extras, k_scale)
        if v_new is not None:
            store_cache(v, page, slot, kv_head, channels, is_written & is_channel, values, v_scale)
    tl.debug_barrier()
