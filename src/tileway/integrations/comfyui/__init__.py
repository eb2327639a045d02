"""Nodes for ComfyUI, which finds them through the file that `tileway comfyui install` writes."""

from tileway.integrations.comfyui.nodes import TilewayAttention, TilewayVSA

NODE_CLASS_MAPPINGS = {"TilewayAttention": TilewayAttention, "TilewayVSA": TilewayVSA}
NODE_DISPLAY_NAME_MAPPINGS = {"TilewayAttention": "Tileway Attention", "TilewayVSA": "Tileway VSA (Wan)"}

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
