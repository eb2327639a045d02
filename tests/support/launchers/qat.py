from unittest.mock import patch

import torch

from tileway.ops.qat import switches
from tileway.ops.qat import triton as qat
from tileway.ops.qat.interface import Settings

# Head size, dtype, causal, long. SM80 and SM120 share their schedules, so they share the work: a variant takes 8 s.
TRAINING, LARGEST = (128, torch.bfloat16, False, True), (256, torch.float16, True, False)
QAT_VARIANTS = {
    80: [TRAINING],
    90: [(16, torch.float16, True, False)],
    100: [TRAINING, (128, torch.bfloat16, False, False), LARGEST],
    120: [LARGEST],
}


def call(chip, batch, heads, tiling):
    qat.major_of = lambda _: chip // 10
    for variant in QAT_VARIANTS[chip]:
        call_qat(batch, heads, tiling.num_tokens, *variant)


def call_qat(batch, heads, tokens, dim, dtype, causal, long):
    x, settings = torch.empty(batch, tokens, heads, dim, dtype=dtype), Settings(causal, 1.0, 128, "row_max")
    _, *saved = qat.attend((x, x, x), settings, True, long)
    with patch.object(switches, "wide_backward", return_value=long):
        qat.attend_backward(x, (x, x, x), *saved, settings)
