"""The `triton` route: each step of `reference.py` as one launch of a kernel in `kernels_triton`."""

from __future__ import annotations

from collections.abc import Callable

from tileway.kernels_triton.common.launch import form, launch, steps
from tileway.kernels_triton.draft import draft_attention, markov_logits
from tileway.ops.draft.interface import Attention, Markov


def prepare_attention(tensors: Attention, scale: float) -> Callable[[Attention], None]:
    q, ring, positions, slots, lo, last, block, sinks, out = tensors
    (batch, tokens, heads, dim), device = q.shape, q.device
    programs = batch * -(-tokens * heads // draft_attention.ROWS.value)
    q_steps, out_steps, ring_steps, block_steps = map(steps, (q, out, ring, block))
    forms = *map(form, (positions, slots, lo, last, sinks)), positions.stride(0) * positions.element_size()
    layout = *forms, tokens, heads, *ring.shape[:2], float(scale), dim
    options = {"num_warps": draft_attention.WARPS, "num_stages": draft_attention.STAGES}

    def run(each: Attention) -> None:
        vectors = (each.q, *q_steps), (each.out, *out_steps), (each.ring, *ring_steps), (each.block, *block_steps)
        indices = each.positions, each.slots, each.lo, each.last
        launch(draft_attention.draft_attention, device, programs, *vectors, *indices, each.sinks, *layout, **options)

    return run


def prepare_markov(tensors: Markov) -> Callable[[Markov], None]:
    base, prev, embed, weight, out = tensors
    (batch, words), (embedded, rank), device = base.shape, embed.shape, base.device
    programs = -(-words // markov_logits.WORDS.value)
    embed_steps, weight_steps = steps(embed), steps(weight)
    layout = form(prev), *steps(base), *steps(out), batch, words, embedded, rank

    def run(each: Markov) -> None:
        factors = (each.embed, *embed_steps), (each.weight, *weight_steps)
        launch(markov_logits.markov_logits, device, programs, each.base, each.out, *factors, each.prev, *layout)

    return run
