"""The random choices of one call."""

import math
import random

import torch

EDGES = (8, 16, 32, 64, 128, 256)
LARGEST_SCALE = 1.5  # times the usual one
SERIES = 50  # seeds in a row that can share their Triton kernels
FREE = 2  # So many of them, the first ones, never do.


class Dice(random.Random):
    """Also seeds torch, whose CPU generator draws the values. So a CPU can repeat the call of a GPU.

    With `is_small` the sizes suit Triton's interpreter. With `has_variants` a call may need a Triton kernel of its own.

    With `shares_kernels`, most calls are in a series. `series` then draws the same for all of its seeds, so it suits
    choices whose combinations make hundreds of Triton kernels. For any other call, `series` is these dice themselves.
    """

    def __init__(self, seed, *, is_small=False, has_variants=False, shares_kernels=False):
        super().__init__(seed)
        self.is_small, self.has_variants = is_small, has_variants
        self.is_in_series = shares_kernels and seed % SERIES >= FREE
        self.series = Dice((1 << 32) + seed // SERIES) if self.is_in_series else self
        torch.default_generator.manual_seed(seed)

    def chance(self, share=0.5):
        return self.random() < share

    def among(self, *values):
        return self.choice(values)

    def variant(self, usual, *others):
        """A choice that would cost a GPU seconds of compiling."""
        drawn = self.among(usual, *others)
        return drawn if self.has_variants else usual

    def size(self, most, least=1, *, small=None):
        """Evenly spread over the magnitudes, or over the range, or beside a multiple of a power of two."""
        most = max(small if self.is_small and small else most, least)
        kind, edge = self.random(), self.choice(EDGES)
        if kind < 0.3 and edge < most:
            return min(max(edge * self.randint(1, most // edge) + self.randint(-1, 1), least), most)
        return self.randint(least, most) if kind < 0.6 else least - 1 + int((most - least + 2) ** self.random())

    def engine_dim(self):
        """A head size of the block-sparse engine. A row of 8 or 16 values can be too near zero to be judged alone."""
        return self.among(64, 128, 8 * self.randint(3, 15))

    def half(self):
        return self.among(torch.bfloat16, torch.bfloat16, torch.float16)

    def floating(self):
        return self.among(torch.float32, torch.bfloat16, torch.float16)

    def index(self):
        return self.among(torch.int32, torch.int64)

    def scale(self, dim):
        """Scores stay of the order of 1, where softmax is well conditioned."""
        return self.among(None, None, self.among(0.3, LARGEST_SCALE, -1.0) / math.sqrt(dim))

    def some(self, share=0.5, **options):
        """Each of the options, with this chance."""
        return {name: value for name, value in options.items() if self.chance(share)}
