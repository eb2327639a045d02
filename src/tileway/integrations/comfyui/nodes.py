"""The nodes as ComfyUI sees them: their inputs, and a function from a MODEL to its patched clone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tileway.integrations.comfyui import gates as gate_models
from tileway.integrations.comfyui.attention import with_attention
from tileway.integrations.comfyui.vsa import with_vsa
from tileway.integrations.takeover import Settings
from tileway.ops import validate

Inputs = dict[str, dict[str, tuple[object, ...]]]

_PRECISION = (list(validate.PRECISIONS), {"default": "full", "tooltip": "int8 allows 8-bit products."})


class TilewayAttention:
    """Runs any model's attention on tileway, in 8 bits or with sparsity if asked. It needs no training."""

    DESCRIPTION = __doc__
    CATEGORY = "tileway"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:  # noqa: N802 (ComfyUI's name)
        layers = "Blocks that never have sparsity, as in: 0, 1, -1. Negative indices count from the end."
        tokens = "A call with fewer queries or keys stays with ComfyUI."
        measure = "Log each block's error against exact attention after every run."
        return {
            "required": {
                "model": ("MODEL",),
                "precision": _PRECISION,
                "sparsity": _share(0.0, 0.99, "The share of key blocks that a block of queries only summarises."),
                "dense_until": _share(0.2, 1.0, "This share of a sampler's first steps has no sparsity."),
                "dense_layers": ("STRING", {"default": "0", "tooltip": layers}),
                "min_tokens": ("INT", {"default": 4096, "min": 0, "max": 1 << 24, "tooltip": tokens}),
            },
            "optional": {"measure": ("BOOLEAN", {"default": False, "tooltip": measure})},
        }

    def patch(
        self,
        model: Any,
        precision: str = "full",
        sparsity: float = 0.0,
        dense_until: float = 0.2,
        dense_layers: str | Iterable[int] = "0",
        min_tokens: int = 4096,
        measure: bool = False,
    ) -> tuple[Any]:
        settings = Settings(precision, sparsity, dense_until, _indices(dense_layers), min_tokens, measure)
        return (with_attention(model, settings),)


class TilewayVSA:
    """Runs a Wan model that was trained for video sparse attention, with the gates that ComfyUI drops on loading."""

    DESCRIPTION = __doc__
    CATEGORY = "tileway"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:  # noqa: N802 (ComfyUI's name)
        gates = "The file that holds the to_gate_compress weights. It is usually the model's own."
        return {
            "required": {
                "model": ("MODEL",),
                "gates": (gate_models.file_names(), {"tooltip": gates}),
                "sparsity": _share(0.8, 1.0, "The share of tiles that a tile skips. Use the checkpoint's own."),
                "precision": _PRECISION,
            }
        }

    def patch(self, model: Any, gates: str, sparsity: float = 0.8, precision: str = "full") -> tuple[Any]:
        return (with_vsa(model, gates, sparsity, precision),)


def _share(default: float, most: float, tooltip: str) -> tuple[object, ...]:
    # The editor rounds a number to its step, unless `round` is finer.
    return "FLOAT", {"default": default, "min": 0.0, "max": most, "step": 0.005, "round": 0.001, "tooltip": tooltip}


def _indices(layers: str | Iterable[int]) -> Iterable[int]:
    if not isinstance(layers, str):
        return layers
    try:
        return [int(word) for word in layers.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"dense_layers must be block indices, as in '0, 1, -1', or empty, got {layers!r}") from None
