"""Thin adapters that put the operations inside other programs. Each imports its host only when used."""

from importlib import import_module

_MODULES = ("comfyui", "diffusers", "fastvideo", "sglang", "transformers")


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
