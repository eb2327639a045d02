"""What a benchmark run measures, and how the results compare."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import NamedTuple

from tileway.measure.cases import Benchmark, Mode, Peer, Target

_ORDINARY = {Mode.DETERMINISTIC: Mode.TRAINING, Mode.INT8: Mode.FORWARD}


class Entry(NamedTuple):
    """One contender, which is a route's name or a peer, on one benchmark in one mode.

    In an integration's suite `op` is the integration, and a route is forced on the operations in `forced`.
    `pinned` are stages, each with the route that it runs on whatever the contender.
    In a sweep, the entry stands at `x` on the `axis` of that name.
    """

    op: str
    benchmark: Benchmark
    mode: Mode
    contender: str | Peer
    forced: tuple[str, ...] = ()
    pinned: tuple[tuple[str, str], ...] = ()
    axis: str | None = None
    x: float | None = None

    @property
    def case(self) -> tuple[str, str, str]:
        """The operation, shape and values, which together name the inputs."""
        return self.op, self.benchmark.shape, self.benchmark.values

    @property
    def route(self) -> str | None:
        """The route's name, or None for a peer."""
        return None if isinstance(self.contender, Peer) else self.contender

    @property
    def name(self) -> str:
        """The contender's name in the tables."""
        return self.contender.name if isinstance(self.contender, Peer) else f"tileway {self.contender}"

    @property
    def timed_mode(self) -> Mode:
        """A peer runs as it usually does beside our deterministic pass, and beside our 8-bit forward."""
        return self.mode if self.route else _ORDINARY.get(self.mode, self.mode)

    @property
    def key(self) -> Hashable:
        """Entries with equal keys share one measurement."""
        is_yardstick = isinstance(self.contender, Peer) and self.contender.yardstick
        return self.case[:2] if is_yardstick else self.case, self.timed_mode, self.name


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A checked time, or with `ok` false the `message` that says why there is none."""

    ok: bool = False
    message: str = ""
    error: float | None = None
    mean_error: float | None = None
    worst_error: float | None = None
    exact_share: float | None = None
    ms: float | None = None
    tflops: float | None = None
    gbps: float | None = None
    runs: int = 0
    peak_bytes: int | None = None
    peak_per_output: float | None = None


@dataclass(frozen=True)
class Outcome:
    """A target beside what was measured. `met` is None when a peer or a mode that it names was not timed."""

    kind: str
    of: str
    target: float
    measured: float | None
    met: bool | None
    unit: str = "x"


@dataclass(frozen=True)
class _Label:
    op: str
    shape: str
    values: str
    mode: str
    contender: str
    route: str | None
    device: str


@dataclass(frozen=True, kw_only=True)
class Row(Measurement, _Label):
    """An entry's measurement. One of ours also has its speed relative to each peer, and its targets."""

    speedup: dict[str, float] = field(default_factory=dict)
    targets: tuple[Outcome, ...] = ()
    axis: str | None = None
    x: float | None = None
    caveat: str = ""


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    """The entries that have to be measured: the first with each key."""
    firsts: dict[Hashable, Entry] = {}
    for entry in entries:
        firsts.setdefault(entry.key, entry)
    return list(firsts.values())


def rows_of(entries: Iterable[Entry], measured: Mapping[Hashable, Measurement], device: str) -> list[Row]:
    """A row for each entry whose key has been measured. Entries of one case and mode must be adjacent."""
    rows = []
    for _, group in groupby((e for e in entries if e.key in measured), lambda entry: (entry.case, entry.mode)):
        rivals = [(entry, measured[entry.key]) for entry in group]
        peers = {entry.name: result for entry, result in rivals if not entry.route}
        rows += [_row(entry, measured, peers, device) for entry, _ in rivals]
    return rows


def _row(entry: Entry, measured: Mapping[Hashable, Measurement], peers: Mapping[str, Measurement], device: str) -> Row:
    result = measured[entry.key]
    speedup: dict[str, float] = {}
    targets: Sequence[Target] = ()
    if entry.route and result.ms:
        speedup = {name: peer.ms / result.ms for name, peer in peers.items() if peer.ms}
        targets = [t for t in entry.benchmark.targets if (t.route, t.mode) == (entry.route, entry.mode)]
    outcomes = tuple(
        _over_own(target, entry, measured) if target.over else _outcome(target, speedup, result, peers)
        for target in targets
    )
    label = *entry.case, entry.mode.value, entry.name, entry.route, device
    caveat = entry.contender.caveat if isinstance(entry.contender, Peer) else ""
    return Row(*label, **asdict(result), speedup=speedup, targets=outcomes, axis=entry.axis, x=entry.x, caveat=caveat)


def _over_own(target: Target, entry: Entry, measured: Mapping[Hashable, Measurement]) -> Outcome:
    other = entry._replace(mode=target.over or entry.mode)
    ms, other_ms = (measured.get(each.key, Measurement()).ms for each in (entry, other))
    of = f"time over its own {other.mode.value}, at most" if target.time else f"speed over its own {other.mode.value}"
    if not (ms and other_ms):
        return Outcome(target.kind, of, target.value, None, None)
    if target.time:
        return Outcome(target.kind, of, target.value, ms / other_ms, ms / other_ms <= target.value)
    return Outcome(target.kind, of, target.value, other_ms / ms, other_ms / ms >= target.value)


def _over_peers_peak(target: Target, result: Measurement, peers: Mapping[str, Measurement]) -> Outcome:
    lowest = min(peers.get(name, Measurement()).peak_bytes or 0 for name in target.peers)
    ratio = result.peak_bytes / lowest if result.peak_bytes is not None and lowest else None
    met = None if ratio is None else ratio <= target.value
    return Outcome(target.kind, f"peak memory over {' and '.join(target.peers)}, at most", target.value, ratio, met)


def _outcome(
    target: Target, speedup: dict[str, float], result: Measurement, peers: Mapping[str, Measurement]
) -> Outcome:
    if target.memory:
        return _over_peers_peak(target, result, peers)
    if not target.peers and target.mode is Mode.HOST and result.ms:
        micros = result.ms * 1e3
        return Outcome(target.kind, "time of a call, at most", target.value, micros, micros <= target.value, "us")
    if not target.peers:
        peak = result.peak_per_output
        met = None if peak is None else peak <= target.value
        return Outcome(target.kind, "peak memory over the output, at most", target.value, peak, met)
    rivals = f"{'the faster of ' if len(target.peers) > 1 else ''}{' and '.join(target.peers)}"
    quantity = "TFLOP/s" if target.density else "speed"
    of = f"time over {rivals}, at most" if target.time else f"{quantity} over {rivals}"
    if any(peer not in speedup for peer in target.peers):
        return Outcome(target.kind, of, target.value, None, None)
    speed = min(speedup[peer] for peer in target.peers) * (target.density or 1)
    if target.time:
        return Outcome(target.kind, of, target.value, 1 / speed, 1 / speed <= target.value)
    return Outcome(target.kind, of, target.value, speed, speed >= target.value)
