"""`attn_implementation="tileway"` for Hugging Face transformers: `decode_attention` for each step and each draft."""

from tileway.integrations.transformers import masks, models
from tileway.integrations.transformers.forward import attention
from tileway.integrations.transformers.models import NAME

__all__ = ["attention", "register"]


def register() -> None:
    """Adds `attn_implementation="tileway"` to transformers, for every model of this process."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError(
            f'attn_implementation="{NAME}" needs transformers 5 or later: pip install "transformers>=5" ({error})'
        ) from error
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, masks.create)  # Without it, models would attend to padding.
    models.extend_class_tables(PreTrainedModel)
