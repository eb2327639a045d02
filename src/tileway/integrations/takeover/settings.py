"""What the user asks for, validated, and the sparsity that follows from it for one step and block."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tileway.ops import validate


@dataclass(frozen=True)
class Settings:
    """Making one validates it, and so does `dataclasses.replace`.

    Attributes:
        precision: As in `tileway.attention`.
        sparsity: As in `tileway.attention`.
        dense_until: This share of each run's first steps has no sparsity.
        dense_layers: The blocks that never have sparsity. Negative indices count from the end.
        min_tokens: A call with fewer queries or keys stays with the host.
        measure: Whether to compare a sample of each call's rows with exact attention.
    """

    precision: str = "full"
    sparsity: float = 0.0
    dense_until: float = 0.2
    dense_layers: Iterable[int] = (0,)
    min_tokens: int = 4096
    measure: bool = False

    def __post_init__(self) -> None:
        checked = {
            "precision": validate.choice("precision", self.precision, validate.PRECISIONS),
            "sparsity": validate.share("sparsity", self.sparsity, allows_one=False),
            "dense_until": validate.share("dense_until", self.dense_until),
            "dense_layers": _indices("dense_layers", self.dense_layers),
            "min_tokens": validate.integer("min_tokens", self.min_tokens, least=0),
            "measure": validate.flag("measure", self.measure),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def validate_layers(self, blocks: int) -> None:
        """Raises `ValueError` unless a model of so many blocks has all of `dense_layers`."""
        if any(not -blocks <= index < blocks for index in self.dense_layers):
            raise ValueError(
                f"dense_layers must lie in [{-blocks}, {blocks}), as the model has {blocks} blocks, "
                f"got {self.dense_layers}"
            )

    def sparsity_at(self, progress: float | None, block: int | None, blocks: int) -> float:
        """The sparsity of one call.

        Args:
            progress: The steps that this run has finished over all its steps, or None if there are no steps.
            block: The index of the call's block, or None if it is in none.
            blocks: How many blocks the model has.
        """
        is_early = progress is not None and progress < self.dense_until
        is_dense = block is not None and (block in self.dense_layers or block - blocks in self.dense_layers)
        return 0.0 if is_early or is_dense else self.sparsity


def _indices(name: str, values: Any) -> tuple[int, ...]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a collection of block indices, got {type(values).__name__}")
    return validate.integers(name, tuple(values), least=-(1 << 31))
