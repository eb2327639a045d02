"""The counts of each layer's calls, as rows and as a table, and the warning when none reached tileway."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import TypedDict

import torch
from torch import Tensor

from tileway.routing import RouteWarning


class Row(TypedDict):
    """One attention layer's calls."""

    layer: str
    tileway: int  # the calls that ran on tileway
    sparse: int  # those of them that had sparsity
    host: int  # the calls that stayed with the host
    reasons: dict[str, int]  # how many stayed for each reason
    error: float | None  # the mean relative error of the measured calls, or None if none was measured
    worst_head: float | None  # the largest relative error of one head in one call


class Tally:
    """One layer's counts. The errors stay on their device until a row is asked for."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.taken = self.sparse = self._measured = 0
        self.reasons = Counter[str]()
        self._errors: Tensor | None = None  # the sum of the calls' errors, and the worst head's error

    def leave(self, reason: str) -> None:
        """Counts a call that stayed with the host."""
        self.reasons[reason] += 1

    def take(self, *, is_sparse: bool, errors: Tensor | None = None) -> None:
        """Counts a call that ran on tileway. `errors` holds its error, and that of its worst head."""
        self.taken += 1
        self.sparse += is_sparse
        if errors is None:
            return
        if self._errors is not None:
            total, worst = self._errors.to(errors.device)
            errors = torch.stack([total + errors[0], worst.maximum(errors[1])])
        self._errors = errors
        self._measured += 1

    def row(self, layer: str) -> Row:
        total, worst = (None, None) if self._errors is None else self._errors.tolist()
        return Row(
            layer=layer,
            tileway=self.taken,
            sparse=self.sparse,
            host=self.reasons.total(),
            reasons=dict(self.reasons),
            error=None if total is None else total / self._measured,
            worst_head=worst,
        )


class Report:
    """The tallies of a model's layers, in the order in which they were first asked for."""

    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}
        self._has_warned = False
        self._earlier: tuple[int, Counter[str]] = 0, Counter()  # the totals when the last run ended

    def tally(self, layer: str) -> Tally:
        if layer not in self._tallies:
            self._tallies[layer] = Tally()
        return self._tallies[layer]

    def rows(self) -> list[Row]:
        return [tally.row(layer) for layer, tally in self._tallies.items()]

    def reset(self) -> None:
        """Sets every count to zero, and forgets the errors."""
        self._earlier = 0, Counter()
        for tally in self._tallies.values():
            tally.reset()

    def warn_if_unused(self, name: str, otherwise: str | None = None) -> None:
        """Ends a run. The first run in which no call reached tileway gives a `RouteWarning` with the reasons.

        Args:
            name: What the user called to get here, such as "enable_attention".
            otherwise: The reason to give if the run had no attention call at all. With None, such a run is passed over.
        """
        if self._has_warned:
            return
        taken, reasons = 0, Counter[str]()
        for tally in self._tallies.values():
            taken += tally.taken
            reasons.update(tally.reasons)
        (taken_before, reasons_before), self._earlier = self._earlier, (taken, reasons)
        why = _listed(reasons - reasons_before) or otherwise
        if taken == taken_before and why:
            self._has_warned = True
            message = f"{name}: no attention call of this run reached tileway. They stayed with the host for: {why}"
            warnings.warn(message, RouteWarning, stacklevel=2)

    def __str__(self) -> str:
        rows = self.rows()
        errors = ["error", "worst head"] if any(row["error"] is not None for row in rows) else []
        lines = [["layer", "tileway", "sparse", "host", *errors, "why the host"]]
        for row in rows:
            counts = [str(count) for count in (row["tileway"], row["sparse"], row["host"])]
            shares = ["" if x is None else f"{x:.2%}" for x in (row["error"], row["worst_head"])] if errors else []
            why = _listed(Counter(row["reasons"])) if len(row["reasons"]) > 1 else "".join(row["reasons"])
            lines.append([row["layer"], *counts, *shares, why])
        first, *widths, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([layer.ljust(first), *map(str.rjust, numbers, widths), why]).rstrip()
            for layer, *numbers, why in lines
        )


def _listed(reasons: Counter[str]) -> str:
    return "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common())
