"""Where a model's text tokens sit among the tokens that its attention sees. This is all that differs between classes.

A model that is not listed still works. If its layers join the text to the video, both ends are taken for text.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import nn


class Text(NamedTuple):
    """One class's text.

    Attributes:
        is_first: The text may be at the start.
        is_last: The text may be at the end.
        length_from: For layers that get text and video as one tensor, the model's argument that is the text.
        end_from: Or the model's argument whose largest index is that of the last token of text or audio.
        masks_queries: The layers also hide every key from the queries that are padding, whose results nothing reads.
    """

    is_first: bool = False
    is_last: bool = False
    length_from: str = ""
    end_from: str = ""
    masks_queries: bool = False


UNLISTED = Text(is_first=True, is_last=True)
_CLASSES = {
    "CogVideoXTransformer3DModel": Text(is_first=True),
    "FluxTransformer2DModel": Text(is_first=True, length_from="encoder_hidden_states"),
    "HunyuanVideoTransformer3DModel": Text(is_last=True),
    "HunyuanVideo15Transformer3DModel": Text(is_last=True, masks_queries=True),
    "MiniMaxH3Transformer3DModel": Text(is_first=True, end_from="audio_indices"),
    "MochiTransformer3DModel": Text(is_last=True),
}


def text_of(model: nn.Module) -> Text:
    return next((_CLASSES[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _CLASSES), UNLISTED)
