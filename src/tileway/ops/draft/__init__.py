"""The steps of a speculative drafter: attention over a ring of recent vectors, and Markov logits."""

from tileway.ops.draft.api import draft_attention, markov_logits

__all__ = ["draft_attention", "markov_logits"]
