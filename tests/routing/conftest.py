"""Toy operations on a made-up machine. `attend` is made of `pool`, which runs by itself, and the fused `inner`."""

import hashlib
import json
import sys
import sysconfig
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import tileway.runtime
from tileway.routing import Implementation, Operation, Route, Stage, operations, register, registry, selector, toolchain
from tileway.runtime import manifest

BUILT = [("attend", "sm90a"), ("pool", "sm80"), ("pool", "sm90a"), ("pool", "sm100"), ("pool", "sm120")]


@dataclass(frozen=True)
class Facts:
    dim: int = 64
    length: int = 128
    pooled: bool = True


def describe(x, *, pooled=True):
    return Facts(x.shape[1], x.shape[0], pooled), x.device


def head_size(call):
    return [] if call.dim == 64 else [f"needs head size 64, got {call.dim}"]


def too_short(call):
    return [] if call.length >= 1024 else [f"pays off from 1024 tokens, got {call.length}"]


def route(name, *args, **kwargs):
    return Route(name, Implementation("toys", *args, **kwargs))


@pytest.fixture(autouse=True)
def toys():
    real = operations()
    registry.OPERATIONS.clear()
    reference, triton = route("reference"), route("triton", head_size, triton=True)
    pool_routes = (route("cubin", cubins=("pool",)), route("triton", triton=True), reference)
    pool = register(Operation("pool", pool_routes, describe, "toys"))
    inner = register(Operation("inner", (triton, reference), describe, "toys"))
    cubin = route("cubin", head_size, lambda call: ["x is copied"], cubins=("attend",))
    long = route("triton_long", head_size, triton=True, declines=too_short)
    stages = (Stage(pool, lambda call: call if call.pooled else None), Stage(inner, lambda call: call, fused=True))
    register(Operation("attend", (cubin, long, triton, reference), describe, "toys", stages))
    selector.reset()

    def attend(x, *, pooled=True):
        raise AssertionError("explain must not call the function")

    yield SimpleNamespace(Facts=Facts, route=route, attend_function=attend, **operations())
    registry.OPERATIONS.clear()
    registry.OPERATIONS.update(real)
    selector.reset()


@pytest.fixture(autouse=True)
def box(monkeypatch, tmp_path):
    """A healthy Hopper machine that a test may then break."""
    box = SimpleNamespace(capability=(9, 0), cuda=(13, 0), triton=True, loaded=[], cubins=tmp_path / "cubins")
    box.model, box.include, box.tools = "NVIDIA H100", tmp_path / "include", tmp_path / "triton/backends/nvidia/bin"
    for folder in (box.cubins, box.include, box.tools):
        folder.mkdir(parents=True)
    (box.include / "Python.h").touch()
    spec = SimpleNamespace(origin=str(tmp_path / "triton/__init__.py"))
    cubins = []
    for name, arch in BUILT:
        file = f"{name}.{arch}.cubin"
        (box.cubins / file).write_text(file)
        cubins.append({"name": name, "arch": arch, "file": file, "sha256": hashlib.sha256(file.encode()).hexdigest()})
    (box.cubins / "manifest.json").write_text(json.dumps({"version": 1, "cuda": "12.9", "cubins": cubins}))
    box.kernel = SimpleNamespace(probe=lambda name, device: box.loaded.append((name, box.capability)))

    monkeypatch.setattr(manifest, "DIRECTORY", box.cubins)
    monkeypatch.setattr(tileway.runtime, "kernel", box.kernel, raising=False)
    monkeypatch.setattr(tileway.runtime, "driver", SimpleNamespace(cuda_version=lambda: box.cuda), raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: box.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: box.model)
    monkeypatch.setattr(toolchain, "find_spec", lambda name: spec if box.triton else None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(box.include))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_CACHE_MANAGER", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return box


@pytest.fixture
def run(toys):
    """Selects as an operation's torch op does."""

    def run(op="attend", device="cuda:0", **facts):
        return selector.select(operations()[op], Facts(**facts), torch.device(device), tileway.routing.forced())

    return run
