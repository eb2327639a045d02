"""Prints, as JSON, the present form of each name in `surface.json` and of every torch operator.

It runs in a process of its own, because the FastVideo stand-in cannot be uninstalled, and because a saved program
depends on which operators a fresh import registers.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path

import torch

import tileway


def signature(function):
    """The parameters as they are written in a definition, without annotations."""
    if inspect.isbuiltin(function):  # From torch 2.14 on, an autograd function's `apply` is.
        return "(*args, **kwargs)"
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def form(module, name):
    """A function's signature, a constant's value after an equals sign, or None if the name is gone."""
    try:
        value = getattr(import_module(module), name)
    except (AttributeError, ImportError):
        return None
    return signature(value) if callable(value) else f"= {value!r}"


def schemas():
    found = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("tileway::")]
    return {str(each).partition("(")[0]: str(each) for each in sorted(found, key=str)}


def describe(names):
    tileway.vsa  # noqa: B018 (the first use of a public name registers the operators)
    operators = schemas()
    tileway.integrations.fastvideo.install()
    forms = {module: {name: form(module, name) for name in each} for module, each in names.items()}
    return {"names": forms, "operators": operators, "stand_in_operators": schemas()}


if __name__ == "__main__":
    released = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))
    print(json.dumps(describe(released["names"])))
