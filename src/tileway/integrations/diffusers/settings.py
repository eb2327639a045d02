"""The settings of VSA on one model, and their place in its config, with which `save_pretrained` writes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tileway.ops import validate
from tileway.ops.block_sparse.tiling import checked_tiling

KEY = "_tileway_vsa"  # diffusers keeps a key with an underscore, and does not hand it to the model's constructor.


class _DefaultNumber(float):
    """A default that can be told from the same value given by the caller, so that it yields to a saved one."""


class _DefaultTuple(tuple[int, ...]):
    """Likewise."""


SPARSITY, TILE, DENSE_LAYERS = _DefaultNumber(0.8), _DefaultTuple((4, 4, 4)), _DefaultTuple()


class Settings(NamedTuple):
    sparsity: float
    tile: tuple[int, ...]
    dense_layers: tuple[int, ...]
    has_gates: bool


def saved(config: Mapping[str, Any]) -> Mapping[str, Any]:
    entry = config.get(KEY) or {}
    if not isinstance(entry, Mapping):
        raise TypeError(f"{KEY} in the model's config must be a mapping, got {type(entry).__name__}")
    return entry


def chosen(given: Mapping[str, Any], stored: Mapping[str, Any], *, blocks: int, has_gates: bool) -> Settings:
    """The caller's `sparsity`, `tile` and `dense_layers`, with the stored ones for those that were left out."""
    values = {
        name: stored.get(name, value) if isinstance(value, (_DefaultNumber, _DefaultTuple)) else value
        for name, value in given.items()
    }
    tile = checked_tiling((1, 1, 1), values["tile"], ()).box
    sparsity = validate.share("sparsity", values["sparsity"])
    return Settings(sparsity, tile, _valid_layers(values["dense_layers"], blocks), has_gates)


def write(model: Any, entry: Mapping[str, Any]) -> None:
    """Sets the entry in the model's config, or removes it if it is empty."""
    model.register_to_config(**{KEY: entry})
    if not entry:  # diffusers has no public way to remove a key.
        model._internal_dict = type(model.config)({key: x for key, x in model.config.items() if key != KEY})


def _valid_layers(layers: Any, count: int) -> tuple[int, ...]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"dense_layers must be a collection of block indices, got {type(layers).__name__}")
    indices = validate.integers("dense_layers", tuple(layers), least=-count)
    if any(index >= count for index in indices):
        raise ValueError(f"dense_layers must be below {count}, the model's number of blocks, got {indices}")
    return tuple(sorted({index % count for index in indices}))
