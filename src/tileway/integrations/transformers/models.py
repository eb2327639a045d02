"""What a model does with the name of its attention, other than look it up in transformers' attention interface."""

from __future__ import annotations

import inspect
import re
import sys
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch

NAME = "tileway"

# The masks that a model needs, from the least demanding to the most. Dynamo takes a number as a constant.
SKIPPABLE = 0  # SDPA's: boolean, or None where `is_causal` says as much
BOOLEAN = 1  # the same, but never None for several causal queries
ADDITIVE = 2  # eager attention's

# These feed a padding token's result to later tokens. Such a query sees no key, which gives zeros under a boolean mask
# and the mean of the values under eager attention's.
_READ_PADDING = ("blt", "recurrent_gemma")
_TESTS_FOR_SDPA = re.compile(r"""_attn_implementation\s*(?:[=!]=|(?:not\s+)?in\b)[^:\n]*["']sdpa["']""")
_DEFINES_ATTENTION = re.compile(r"^class \w*Attention\w*\((?:torch\.)?nn\.Module\):", re.MULTILINE)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def masks_needed(config_class: type) -> int:
    """The kind of mask that every model with such a configuration takes. A mask function is given no model."""
    return _masks_needed(config_class)


@cache
def _masks_needed(config_class: type) -> int:
    from transformers import PreTrainedModel

    if getattr(config_class, "model_type", "").startswith(_READ_PADDING):  # BLT has a type for each of its parts.
        return ADDITIVE
    classes: list[Any] = [PreTrainedModel]
    for each in classes:
        classes.extend(each.__subclasses__())
    models = [each for each in classes if each.config_class is config_class]
    if not models or not all(each._supports_sdpa for each in models):
        return ADDITIVE
    return max(map(_masks_needed_by, {module for each in models for module in _modules(each)}), default=BOOLEAN)


def _masks_needed_by(module: ModuleType) -> int:
    """Code that tests for the name "sdpa" takes any other name for eager attention, whose mask is always there."""
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):  # A notebook has no source file.
        return BOOLEAN
    if not _TESTS_FOR_SDPA.search(source):
        return SKIPPABLE
    has_own_attention = _DEFINES_ATTENTION.search(source) and "ALL_ATTENTION_FUNCTIONS" not in source
    return ADDITIVE if has_own_attention else BOOLEAN


def _modules(model_class: type) -> list[ModuleType]:
    """The modules that define a model and the models that it derives from."""
    from transformers import PreTrainedModel

    bases = [each for each in model_class.__mro__ if PreTrainedModel in each.__mro__[1:]]
    return [sys.modules[each.__module__] for each in bases if each.__module__ in sys.modules]


def extend_class_tables(base: Any) -> None:
    """Lets a model that picks its attention class from a table of names keep its own, where it would raise KeyError.

    transformers imports a model's module on demand, so each table is extended when a model checks the name.
    """
    check = base.get_correct_attn_implementation
    if getattr(check, "extends_class_tables", False):
        return

    @wraps(check)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = check(model, *args, **kwargs)
        if name == NAME:
            for table in (each for module in _modules(type(model)) for each in list(vars(module).values())):
                if type(table) is dict and isinstance(table.get("eager"), type):
                    table.setdefault(NAME, table.get("sdpa", table["eager"]))
        return name

    vars(checked)["extends_class_tables"] = True
    base.get_correct_attn_implementation = checked
