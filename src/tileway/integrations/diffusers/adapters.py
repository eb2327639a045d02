"""Warns when a LoRA fine-tuning would leave the gates at zero, or train them and not save them."""

from __future__ import annotations

import warnings
from typing import Any
from weakref import WeakSet

import torch

from tileway.integrations.gate_files import GATE

_RECIPE = f'call enable_vsa first, and then add the adapter with LoraConfig(..., modules_to_save=["{GATE}"])'

unchecked: WeakSet[Any] = WeakSet()  # models with gates that have not yet trained with an adapter


def check(model: Any) -> None:
    """Looks once, at the first forward that trains an adapter: only then is it settled what trains."""
    if model not in unchecked or not hasattr(model, "peft_config"):
        return
    gates = [module for name, module in model.named_modules() if name.endswith(f".{GATE}")]
    of_gates = {x for gate in gates for x in gate.parameters()}
    if not any(x.requires_grad and x not in of_gates for x in model.parameters()):
        return
    unchecked.discard(model)
    weights = [gate.weight for gate in gates if not hasattr(gate, "active_adapters")]  # peft saves what it has wrapped.
    if any(x.requires_grad for x in weights):
        warnings.warn(f"VSA's gates train, but save_lora_adapter will not save them: {_RECIPE}", stacklevel=2)
    elif weights and not any((x.to_local() if hasattr(x, "to_local") else x).any() for x in weights):
        warnings.warn(f"VSA's gates are zero and frozen, so they will not train: {_RECIPE}", stacklevel=2)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def check_while_compiling() -> bool:
    """Runs when a model is traced, and leaves nothing in the graph. Such a function cannot be given the model."""
    for model in list(unchecked):
        check(model)
    return True
