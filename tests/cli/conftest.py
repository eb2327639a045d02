"""The command in this process, on a machine with no GPU and a sound installation."""

import hashlib
import json
import sys
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from tileway.cli import main
from tileway.measure.families.vsa.cases import CASES
from tileway.routing import config, operations, selector
from tileway.runtime import driver, manifest


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    def run(*args):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        done = Done(stop.value.code, *capfd.readouterr())
        assert "Traceback" not in done.err
        return done

    return run


@pytest.fixture(autouse=True)
def cubins(monkeypatch, tmp_path):
    """The folder of made-up cubins: Hopper's own for it alone, and the portable ones for SM100 too."""
    folder, entries = tmp_path / "cubins", []
    folder.mkdir()
    for name in sorted({name for op in operations().values() for route in op.routes for name in route.cubins}):
        for arch in ("sm90a",) if name.startswith("sm90") else ("sm90a", "sm100"):
            file = f"{name.replace('/', '-')}.{arch}.cubin"
            (folder / file).write_text(file)
            entries.append(
                {"name": name, "arch": arch, "file": file, "sha256": hashlib.sha256(file.encode()).hexdigest()}
            )
    (folder / "manifest.json").write_text(json.dumps({"version": 1, "cuda": "12.9", "cubins": entries}))
    monkeypatch.setattr(manifest, "DIRECTORY", folder)
    monkeypatch.setattr(driver, "cuda_version", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the children
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    selector.reset()
    yield folder
    selector.reset()


@pytest.fixture
def routes_file():
    config.path().parent.mkdir(parents=True)
    return config.path()


@pytest.fixture
def with_cases(monkeypatch):
    """Replaces fields of `block_mean`'s record."""
    return lambda **fields: monkeypatch.setitem(CASES, "block_mean", replace(CASES["block_mean"], **fields))
