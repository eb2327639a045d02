"""The build list: which kernel is compiled for which chip."""

# One line per source, relative to kernels_cuda/. Without its suffix, it is the cubin's name.
SOURCES = (
    "portable/block_sparse/dkdv.cu",
    "portable/block_sparse/dq.cu",
    "portable/block_sparse/forward.cu",
    "portable/block_sparse/group_order.cu",
    "portable/block_sparse/int8_forward.cu",
    "portable/block_sparse/int8_pack.cu",
    "portable/block_sparse/mask_bits.cu",
    "portable/block_sparse/mask_transpose.cu",
    "portable/decode/attention.cu",
    "portable/decode/merge_attention.cu",
    "portable/draft/attention.cu",
    "portable/draft/markov_logits.cu",
    "portable/qat/nvfp4_quantize.cu",
    "portable/regroup/basis.cu",
    "portable/regroup/project.cu",
    "portable/regroup/split.cu",
    "portable/regroup/summarize.cu",
    "portable/tiles/gate_backward.cu",
    "portable/tiles/mean.cu",
    "portable/tiles/mean_backward.cu",
    "portable/tiles/scores.cu",
    "portable/tiles/topk.cu",
    "portable/vdn/epilogue.cu",
    "portable/vdn/silu.cu",
    "portable/vdn/stats_prep.cu",
    "portable/vdn/temporal_conv.cu",
    "sm90/block_sparse/dkdv.cu",
    "sm90/block_sparse/dq.cu",
    "sm90/block_sparse/forward.cu",
    "sm90/block_sparse/int8_forward.cu",
    "sm90/block_sparse/int8_pack.cu",
    "sm90/block_sparse/match.cu",
    "sm90/block_sparse/select.cu",
    "sm90/block_sparse/trio_forward.cu",
    "sm90/qat/dkdv.cu",
    "sm90/qat/forward.cu",
)

# A source's folder decides its chips. tileway.runtime.manifest says which chips run the code of each arch.
# The family target sm100f is newer than the first drivers for Blackwell, which may refuse it.
ARCHS = {
    "portable": ("sm80", "sm90a", "sm100", "sm120"),
    "sm90": ("sm90a",),
}
