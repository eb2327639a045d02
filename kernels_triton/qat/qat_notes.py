"""What both backward kernels need to know of each query, computed once so that no tile size can change it.

A program owns 64 queries of one head; reading them bounds it. `notes` is `[batch, heads, blocks, 4, 64]`: base-2 lse,
`d_out · O'`, the factor by which `dv` multiplies a weight before quantising it, and its inverse. Padding's are finite.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E, load_rows
from tileway.kernels_triton.qat.dense import LENGTHS, existing, own_block

QUERIES = tl.constexpr(64)
NOTES = tl.constexpr(4)
LEVEL, DELTA, GAIN, INVERSE = (tl.constexpr(index * QUERIES.value) for index in range(NOTES.value))


@triton.jit
def notes_of(notes, batch, head, first, heads, q_tokens, COUNT: tl.constexpr):
    """The addresses of the first note of `COUNT` queries. `first` is a multiple of `COUNT`."""
    block = (batch * heads + head).to(tl.int64) * tl.cdiv(q_tokens, QUERIES) + first // QUERIES
    return notes + block * (NOTES * QUERIES) + first // COUNT % (QUERIES // COUNT) * COUNT + tl.arange(0, COUNT)


@triton.jit(do_not_specialize=LENGTHS, do_not_specialize_on_alignment=["lse", "unit"])
def qat_notes(d_out, smooth, lse, unit, notes, heads, q_tokens, DIM: tl.constexpr):
    """`unit` is the score whose weight `dv` quantises as 1."""
    batch, head, first = own_block(tl.program_id(0), heads, q_tokens, QUERIES)
    own = existing(first + tl.arange(0, QUERIES), q_tokens)
    at = (batch.to(tl.int64) * q_tokens + own) * heads + head
    level = tl.load(lse + at, mask=own >= 0, other=0.0) * LOG2_E
    excess = level - tl.load(unit + at, mask=own >= 0, other=0.0) * LOG2_E
    d_rows = load_rows(d_out, batch, head, own, DIM).to(tl.float32)
    noted = notes_of(notes, batch, head, first, heads, q_tokens, QUERIES)
    tl.store(noted + LEVEL, level)
    tl.store(noted + DELTA, tl.sum(d_rows * load_rows(smooth, batch, head, own, DIM).to(tl.float32), 1))
    tl.store(noted + GAIN, tl.exp2(excess))
    tl.store(noted + INVERSE, tl.exp2(-excess))
