"""The rule that spreads a sequence over blocks."""

from itertools import product

import pytest

from tileway.ops.decode.splits import LEAST_CHUNK, MOST_SPLITS, RAGGED_CHUNK, splits

UNITS, KEYS, PROCESSORS = (1, 8, 131, 132, 133, 512, 10_000), (1, 256, 257, 5000, 131_072, 2**30), (1, 132, 148)


def blocks(units, keys, *, is_ragged=False):
    return splits(units, keys, 132, is_ragged=is_ragged, is_deterministic=False).blocks


@pytest.mark.parametrize(("is_ragged", "is_deterministic"), list(product([False, True], repeat=2)))
def test_there_is_a_block_for_every_chunk_and_none_to_spare(is_ragged, is_deterministic):
    for units, keys, processors in product(UNITS, KEYS, PROCESSORS):
        cuts = splits(units, keys, processors, is_ragged=is_ragged, is_deterministic=is_deterministic)
        assert 1 <= cuts.blocks == min(cuts.chunks, -(-keys // LEAST_CHUNK)) <= MOST_SPLITS


def test_one_long_sequence_fills_the_chip_in_every_wave():
    for units in (4, 8, 32):
        assert -units * blocks(units, 131_072) % 132 <= 12


def test_a_batch_that_fills_the_chip_is_split_only_if_ragged():
    assert blocks(132, 65_536) == 1
    assert blocks(132, 65_536, is_ragged=True) >= 65_536 // RAGGED_CHUNK


def test_when_deterministic_the_cuts_are_the_same_for_every_call():
    calls = product(UNITS, KEYS, PROCESSORS, (False, True))
    assert len({splits(*call, is_ragged=is_ragged, is_deterministic=True).chunks for *call, is_ragged in calls}) == 1
