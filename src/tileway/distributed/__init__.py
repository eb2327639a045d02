"""Ulysses sequence parallelism: ranks trade their run of the tokens for a share of the heads, and back."""

from tileway.distributed.api import head_range, ulysses

__all__ = ["head_range", "ulysses"]
