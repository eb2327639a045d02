"""The build list: which kernel is compiled for which chip."""

# One line per source, relative to kernels_cuda/. The file's stem is the cubin's name in the manifest.
SOURCES = (
    "portable/decode.cu",
    "portable/draft_attention.cu",
    "portable/gate_backward.cu",
    "portable/markov_logits.cu",
    "portable/mask_bits.cu",
    "portable/mask_transpose.cu",
    "portable/merge_attention.cu",
    "portable/nvfp4_quantize.cu",
    "portable/tile_mean.cu",
    "portable/tile_mean_backward.cu",
    "portable/tile_scores.cu",
    "portable/topk.cu",
    "portable/vdn_epilogue.cu",
    "portable/vdn_silu.cu",
    "portable/vdn_stats_prep.cu",
    "portable/vdn_temporal_conv.cu",
    "sm90/qat_dkdv.cu",
    "sm90/qat_forward.cu",
    "sm90/sparse_dkdv.cu",
    "sm90/sparse_dq.cu",
    "sm90/sparse_forward.cu",
    "sm90/sparse_select.cu",
)

# A source's folder decides its chips. sm90a code runs on Hopper alone, sm100f code on every 10.x chip.
ARCHS = {
    "portable": ("sm80", "sm90a", "sm100f", "sm120"),
    "sm90": ("sm90a",),
}
