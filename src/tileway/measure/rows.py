"""The results of a benchmark, and how they compare."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tileway.measure.cases import Target


@dataclass(frozen=True)
class Outcome:
    """A target beside what was measured. `met` is None when a peer that it names was not timed."""

    kind: str
    of: str
    target: float
    measured: float | None
    met: bool | None


@dataclass(frozen=True)
class Row:
    """One contender on one benchmark in one mode. `route` is None for a peer, and `ms` for a failure."""

    op: str
    shape: str
    inputs: str
    mode: str
    contender: str
    route: str | None
    device: str
    ok: bool = False
    message: str = ""
    error: float | None = None
    ms: float | None = None
    runs: int = 0
    peak_bytes: int | None = None
    peak_per_output: float | None = None
    speedup: dict[str, float] = field(default_factory=dict)
    targets: tuple[Outcome, ...] = ()


def compared(row: Row, peers: Sequence[Row], targets: Sequence[Target]) -> Row:
    """One of our rows, with its speed relative to each peer and the outcome of each of its targets."""
    if row.ms is None:
        return row
    speedup = {peer.contender: peer.ms / row.ms for peer in peers if peer.ms is not None}
    own = [target for target in targets if (target.route, target.mode.value) == (row.route, row.mode)]
    return replace(row, speedup=speedup, targets=tuple(_outcome(t, speedup, row.peak_per_output) for t in own))


def _outcome(target: Target, speedup: dict[str, float], peak: float | None) -> Outcome:
    if not target.peers:
        met = None if peak is None else peak <= target.value
        return Outcome(target.kind, "peak memory over the output, at most", target.value, peak, met)
    of = f"speed over {'the faster of ' if len(target.peers) > 1 else ''}{' and '.join(target.peers)}"
    if any(peer not in speedup for peer in target.peers):
        return Outcome(target.kind, of, target.value, None, None)
    measured = min(speedup[peer] for peer in target.peers)
    return Outcome(target.kind, of, target.value, measured, measured >= target.value)
