"""The operations that tests/ops/test_*.py hold to the common promises. A new family adds its samples here."""

import pytest

from support import decode, draft, qat, vdn_branch, vdn_stages, vdn_window, vsa

SAMPLES = {**vsa.SAMPLES, **qat.SAMPLES, **decode.SAMPLES, **draft.SAMPLES, **vdn_window.SAMPLES, **vdn_branch.SAMPLES}
SAMPLES |= vdn_stages.SAMPLES
WITHOUT_CUBINS = ("gather_linear_state", *vdn_branch.SAMPLES)


def _among(*names):
    return pytest.mark.parametrize("draw", names, indirect=True)


# Each narrows a test's `draw` and `sample` fixtures.
attentions = _among(
    "vsa", "block_sparse_attention", "qat_attention", *vdn_window.SAMPLES, "decode_attention", "draft_attention"
)
trained_attentions = _among("vsa", "block_sparse_attention", "qat_attention", *vdn_window.SAMPLES)
differentiable = _among(
    "vsa", "block_sparse_attention", "block_mean", "qat_attention", *vdn_window.SAMPLES, "nvfp4_fake_quantize"
)
inference_only = _among(*decode.SAMPLES, *draft.SAMPLES, *vdn_stages.SAMPLES)
with_out = _among("decode_attention", *draft.SAMPLES)
with_cubins = _among(*(name for name in SAMPLES if name not in WITHOUT_CUBINS))
