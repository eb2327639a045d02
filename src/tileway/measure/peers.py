"""What the peers of several families share: asking another package whether it can run, and `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from tileway.measure.cases import Peer


def why_unusable(package: str, module: str, objection: Callable[[ModuleType], str] | None = None) -> str:
    """A peer's `why_absent`: the package's `module` fails to import, or `objection(module)` gives a reason."""
    try:
        loaded = import_module(module)
        return objection(loaded) if objection else ""
    except Exception as error:  # noqa: BLE001 (another package's import can fail in any way)
        return f"{package} cannot be used: {error}"


def compiled(peer: Peer) -> Peer:
    """A chain of PyTorch calls as Inductor fuses it. The call that is checked compiles it, so that is not timed."""
    return replace(peer, name=f"compiled {peer.name}", call=partial(_call_compiled, peer.call))


def _call_compiled(call: Callable[..., Tensor], **inputs: Tensor) -> Tensor:
    return _compile(call)(**inputs)


@cache
def _compile(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(call, fullgraph=True, dynamic=False)
