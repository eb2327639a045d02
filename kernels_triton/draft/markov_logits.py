"""Logits plus a low-rank term for the previous token.

A program owns `WORDS` of the vocabulary and keeps their weights while it walks the batch. Reading them bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.scalars import ADDRESS, load_ints

ROWS = tl.constexpr(16)
WORDS = tl.constexpr(64)
RUN_TIME = ["base_row", "out_row", "prev", "prev_form", "batch", "words", "embedded"]


@triton.jit
def _load_factors(x, rows, mask, RANK: tl.constexpr):
    columns = tl.arange(0, RANK)[None, :].to(tl.int64)
    return tl.load(x[0] + rows[:, None] * x[1] + columns * x[2], mask=mask[:, None], other=0.0)


@triton.jit(do_not_specialize=RUN_TIME, do_not_specialize_on_alignment=["base", "out"])
def markov_logits(
    base,
    out,
    embed,  # [embedded, RANK], followed by its strides
    weight,  # [words, RANK], followed by its strides
    prev: ADDRESS,
    prev_form,
    base_row,  # these four are the strides of `base` and `out`
    base_word,
    out_row,
    out_word,
    batch,
    words,
    embedded,
    RANK: tl.constexpr,
):
    word = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    weights = _load_factors(weight, word, word < words, RANK)
    for first in tl.range(0, batch, ROWS, num_stages=1):
        # Load the previous tokens and the base logits.
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        token = load_ints(prev, prev_form, row, row < batch)
        is_valid = (token >= 0) & (token < embedded)
        mask = (row < batch)[:, None] & (word < words)[None, :]
        logits = tl.load(base + row[:, None] * base_row + word[None, :] * base_word, mask=mask)

        # Add the low-rank term, or NaN for a token out of range. The selection also keeps Triton from starting the
        # accumulator at `base`, which must be added last.
        low_rank = tl.dot(_load_factors(embed, token, is_valid & (row < batch), RANK), tl.trans(weights))
        logits += tl.where(is_valid[:, None], low_rank, float("nan"))
        tl.store(out + row[:, None] * out_row + word[None, :] * out_word, logits, mask=mask)
