"""Split-KV: over how many blocks a sequence's keys are spread."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

LEAST_CHUNK = 256  # keys: below this, a second block costs more in merging than it saves
MOST_SPLITS = 64
FIXED_SPLITS = 16
RAGGED_CHUNK = 8192
_BLOCK_COST = 128  # a block's start and end, in keys


class Splits(NamedTuple):
    """A sequence is cut into `chunks` equal parts, but none under `LEAST_CHUNK`. That makes at most `blocks`."""

    chunks: int
    blocks: int


@lru_cache(maxsize=1024)
def splits(units: int, keys: int, processors: int, is_ragged: bool, is_deterministic: bool) -> Splits:
    """For `units` sequences and heads of up to `keys` keys, with one block on a processor at a time."""
    most = min(-(-keys // LEAST_CHUNK), MOST_SPLITS)
    if is_deterministic:  # the cuts then depend on a sequence's own length alone
        return Splits(FIXED_SPLITS, min(most, FIXED_SPLITS))
    least = min(-(-keys // RAGGED_CHUNK), most) if is_ragged else 1  # one long sequence must not hold up the rest

    def cost(count: int) -> float:
        return -(-units * count // processors) * (keys / count + _BLOCK_COST)

    best = min(range(least, most + 1), key=cost)
    return Splits(best, best)
