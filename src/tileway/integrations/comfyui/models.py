"""All that is known of ComfyUI's models: where their blocks are, and where joint attention has its text and mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

# The lists of blocks that a model runs its image or video through. Those of refiners and adapters have other names.
_STACKS = {
    *("blocks", "transformer_blocks", "visual_transformer_blocks", "joint_blocks", "patch_blocks", "layers"),
    *("double_blocks", "double_layers", "double_stream_blocks", "double_stream_layers"),
    *("single_blocks", "single_layers", "single_stream_blocks", "single_stream_layers"),
}


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def blocks_of(network: nn.Module) -> dict[str, nn.Module]:
    """The blocks by name, in the order in which `dense_layers` counts them."""
    return {
        f"{name}.{index}": uncompiled(block)
        for name, stack in uncompiled(network).named_children()
        if name in _STACKS
        for index, block in stack.named_children()
    }


def text_tokens(block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, int] | None:
    """The `prefix` and `suffix` of a block that is called so, or None if they are those of the block before it."""

    def argument(position: int, name: str) -> Any:
        return args[position] if position < len(args) else kwargs[name]

    match type(block).__module__.removeprefix("comfy.ldm."), type(block).__name__:
        case "flux.layers" | "chroma.layers", "DoubleStreamBlock":  # The single-stream blocks follow these.
            tokens = argument(1, "txt").shape[1]
            # Early releases put HunyuanVideo's text last, and mark its blocks so.
            return (0, tokens) if getattr(block, "flipped_img_txt", False) else (tokens, 0)
        case ("qwen_image.model", "QwenImageTransformerBlock") | ("cogvideo.model", "CogVideoXBlock"):
            return argument(1, "encoder_hidden_states").shape[1], 0
        case "modules.diffusionmodules.mmdit", "JointBlock":
            return argument(0, "context").shape[1], 0
        case "genmo.joint_model.asymm_models_joint", "AsymmetricJointBlock":
            return 0, argument(2, "y")[:, : kwargs.get("crop_y")].shape[1]
        case "minimax.model", "DiTBlock":  # Text, references and audio precede the video, which is the last segment.
            return argument(2, "mod_segments")[-1][0], 0
    return None


def mask_source(block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The argument from which this block makes a mask of its own. Other blocks share the model's."""
    if type(block).__name__ != "QwenImageTransformerBlock":
        return None
    source: Tensor | None = args[2] if len(args) > 2 else kwargs.get("encoder_hidden_states_mask")
    return source
