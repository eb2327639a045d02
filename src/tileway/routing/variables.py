"""Every environment variable that tileway reads. No other module looks at the environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tileway.routing.decision import RouteError

ROUTE = "TILEWAY_ROUTE"
ROUTE_PREFIX = "TILEWAY_ROUTE_"

# docs/routes.md shows this table. A change to a variable in it makes the selector decide afresh.
VARIABLES = {
    "TILEWAY_ROUTE_<OP>": "forces the route of one operation and its stages",
    "TILEWAY_ROUTE": "forces a route for every operation that has it",
    "TILEWAY_STRICT": "switch: raise `RouteError` where a `RouteWarning` would be given",
    "TILEWAY_LOG": "switch: print each distinct decision once to stderr",
    "TILEWAY_CHECK": "switch: check indices that live on the GPU, at the cost of a sync",
    "TILEWAY_QAT_LONG": "switch, on by default: off makes `triton_long` refuse",
    "TILEWAY_QAT_WIDE_BACKWARD": "switch, on by default: off keeps QAT's Triton backward on 64x64 tiles",
    "FASTVIDEO_ATTN_QAT_SM100_WIDE_BWD": "FastVideo's name for `TILEWAY_QAT_WIDE_BACKWARD`",
    "FASTVIDEO_ATTN_QAT_SM100_OPTIMIZED": "FastVideo's switch: off turns both QAT switches off",
    "FASTVIDEO_ATTN_QAT_FWD_EXACT_M": "switch: the stand-in saves `kv_tile=32` statistics; `triton_long` is off",
    "FASTVIDEO_ATTN_QAT_FWD_MODE": "`fast`, `balanced` or `reference`: sets `kv_tile` in the FastVideo stand-in",
    "FASTVIDEO_ATTN_QAT_SM120_JOIN_QAT_PV": "FastVideo's switch: it changes no result, here or there",
    "TILEWAY_QAT_DV": "`normalized` or `row_max`: the `dv` of the FastVideo stand-in's QAT",
    "FASTVIDEO_VSA_TRITON": "switch: forces `triton` for the VSA calls of the FastVideo stand-in",
    "FASTVIDEO_KERNEL_VSA_FORCE_TRITON": "FastVideo's older name for `FASTVIDEO_VSA_TRITON`",
    "XDG_CONFIG_HOME": "the folder that holds `tileway/routes.toml` and `tileway/tuned.toml`",
    "HOME": "`$HOME/.config` stands in when `XDG_CONFIG_HOME` is not set",
    "TRITON_INTERPRET": "Triton's own switch: with it, a forced Triton route takes CPU tensors",
    "CC": "the C compiler that Triton uses",
    "PATH": "searched for `gcc`, then `clang`, when `CC` is not set",
    "CPATH": "the C compiler's own: searched for `Python.h`, beside Python's folder of headers",
    "C_INCLUDE_PATH": "the same as `CPATH`",
    "TRITON_PTXAS_PATH": "Triton's own: a `ptxas` to use in place of the one that it brings",
    "TRITON_PTXAS_BLACKWELL_PATH": "the same for SM100 and newer, from Triton 3.6 on",
    "TRITON_CACHE_DIR": "Triton's own: the folder of its cache",
    "TRITON_HOME": "Triton's own: holds `.triton/cache` when `TRITON_CACHE_DIR` is not set; by default `$HOME`",
    "TRITON_CACHE_MANAGER": "Triton's own: with it, the cache's folder is not checked",
}

CHOICES = {
    "FASTVIDEO_ATTN_QAT_FWD_MODE": ("fast", "balanced", "reference"),
    "TILEWAY_QAT_DV": ("row_max", "normalized"),
}

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")

Snapshot = frozenset[tuple[str, str]]

_latest: tuple[Mapping[Any, Any], Snapshot] = ({}, frozenset())


def get(name: str) -> str | None:
    """The value of a variable in `VARIABLES`, or None if it is not set."""
    if name not in VARIABLES:
        raise KeyError(f"{name} is not listed in tileway.routing.variables.VARIABLES")
    return os.environ.get(name)


def switch(name: str, default: bool = False) -> bool:
    """An on/off variable. Unset or empty gives the default; a value that is neither raises `RouteError`."""
    value = (get(name) or "").strip().lower()
    if not value:
        return default
    if value not in _ON + _OFF:
        raise RouteError(f"{name} is {get(name)!r}, expected 1/0, true/false, on/off or yes/no")
    return value in _ON


def choice(name: str, default: str = "") -> str:
    """A variable in `CHOICES`. Unset or empty gives the default; any other value raises `RouteError`."""
    value = (get(name) or "").strip().lower()
    if value and value not in CHOICES[name]:
        raise RouteError(f"{name} is {get(name)!r}, expected {' or '.join(CHOICES[name])}")
    return value or default


def check() -> bool:
    """Whether indices that live on the GPU are checked before a launch."""
    return switch("TILEWAY_CHECK")


def strict() -> bool:
    """Whether a slow fallback is an error."""
    return switch("TILEWAY_STRICT")


def log() -> bool:
    """Whether decisions are printed."""
    return switch("TILEWAY_LOG")


def triton_interprets() -> bool:
    """Whether Triton runs its interpreter. The variable is Triton's, so no value of it is an error here."""
    return (get("TRITON_INTERPRET") or "").lower() in (*_ON, "y")


def snapshot() -> Snapshot:
    """The variables that are set and can change a decision, cheap enough to take on every call."""
    global _latest  # noqa: PLW0603
    # os.environ encodes each key and raises for each missing one: about 1 µs a variable. Comparing the dict
    # behind it with a copy costs 10 ns a variable, and also notices a misspelt TILEWAY_ROUTE_<OP>.
    raw = getattr(os.environ, "_data", os.environ)
    seen, relevant = _latest
    if raw != seen:
        seen = dict(raw)
        pairs = ((os.fsdecode(name), os.fsdecode(value)) for name, value in seen.items())
        relevant = frozenset(pair for pair in pairs if pair[0] in VARIABLES or pair[0].startswith(ROUTE_PREFIX))
        _latest = seen, relevant
    return relevant
