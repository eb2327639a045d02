"""`tileway info`."""

from __future__ import annotations

import difflib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import typer

from tileway import __version__
from tileway.cli.arguments import Json, operations
from tileway.cli.output import print_json, print_table, status
from tileway.routing import RouteError, active_overrides, config, devices, toolchain, tuned, variables
from tileway.runtime import manifest


def info(as_json: Json = False) -> None:
    """Show versions, GPUs, cubins, overrides and tuned orders, what is wrong and how to fix it."""
    report = _report()
    if as_json:
        print_json(report)
    else:
        _print(report)
    raise typer.Exit(1 if report["problems"] else 0)


class _Problems(list[str]):
    @contextmanager
    def noting(self) -> Iterator[None]:
        """Turns the error that ends a block into a problem, so that one does not hide the next."""
        try:
            yield
        except (RouteError, manifest.CubinError) as error:
            self.append(str(error))


def _report() -> dict[str, Any]:
    import torch

    from tileway.runtime import driver

    problems = _Problems()
    gpus, supported, triton = devices.visible_gpus(), driver.cuda_version(), _version_of("triton", "pytorch-triton")
    cubins, overrides = _cubins(problems), _overrides(problems)
    if supported or any(gpu.chip.capability for gpu in gpus):
        with problems.noting():
            manifest.check_driver(supported)
    if gpus or triton:  # A torch for the CPU comes without Triton, and nothing is wrong with that.
        problems += toolchain.problems()
    for capability in (gpu.chip.capability for gpu in gpus):
        if capability and capability >= (8, 0) and (ptxas := toolchain.outdated_ptxas(capability)):
            problems.append(ptxas.problem(capability))
    entries, damage = tuned.read()
    problems += [damage] if damage else []
    return {
        "version": __version__,
        "os": _os(),
        "glibc": _glibc(),
        "machine": platform.machine(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "triton": triton,
        "diffusers": _version_of("diffusers"),
        "transformers": _version_of("transformers"),
        "driver": ".".join(map(str, supported)) if supported else None,
        "devices": [{"index": g.index, "name": g.name, "arch": g.chip.arch, "memory": g.memory} for g in gpus],
        "cubins": cubins,
        "config": str(config.path()),
        "overrides": overrides,
        "tuned_config": str(tuned.path()),
        "tuned": [{**entry._asdict(), "in_use": any(entry.is_for(gpu.name) for gpu in gpus)} for entry in entries],
        "problems": list(dict.fromkeys(problems)),
    }


def _os() -> str:
    kernel = f"{platform.system()} {platform.release()}"
    try:
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {kernel}"
    except OSError:
        return kernel


def _glibc() -> str | None:
    library, version = platform.libc_ver()
    return version if library == "glibc" else None


def _version_of(*distributions: str) -> str | None:
    """The version of the first of these that is installed. Nothing is imported."""
    for distribution in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def _cubins(problems: _Problems) -> list[dict[str, Any]]:
    cubins: list[dict[str, Any]] = []
    with problems.noting():
        for entry in manifest.entries():
            cubins.append({"name": entry.name, "arch": entry.arch, "ok": False})
            with problems.noting():
                entry.read()
                cubins[-1]["ok"] = True
        needed = {name for operation in operations() for route in operation.routes for name in route.cubins}
        problems += [str(manifest.unlisted(name)) for name in sorted(needed - {cubin["name"] for cubin in cubins})]
    return cubins


def _overrides(problems: _Problems) -> list[dict[str, Any]]:
    operations()
    for name in sorted(os.environ):
        if variables.VARIABLES.get(name, "").startswith("switch"):
            with problems.noting():
                variables.switch(name)
        elif name in variables.CHOICES:
            with problems.noting():
                variables.choice(name)
        elif name.startswith("TILEWAY_") and not name.startswith(variables.ROUTE_PREFIX):
            meant = difflib.get_close_matches(name, variables.VARIABLES, n=1, cutoff=0.85)
            if meant and meant != [name]:
                problems.append(f"{name} is set, but tileway does not read it. Did you mean {meant[0]}?")
    overrides: list[dict[str, Any]] = []
    with problems.noting():
        overrides += [override._asdict() for override in active_overrides()]
    return overrides


def _print(report: dict[str, Any]) -> None:
    facts = [
        ("OS", report["os"]),
        ("glibc", report["glibc"] or "none"),
        ("machine", report["machine"]),
        ("Python", report["python"]),
        ("torch", report["torch"]),
        ("torch's CUDA", report["torch_cuda"] or "none"),
        ("Triton", report["triton"] or "not installed"),
        ("diffusers", report["diffusers"] or "not installed"),
        ("transformers", report["transformers"] or "not installed"),
        ("driver", f"supports CUDA {report['driver']}" if report["driver"] else "none"),
    ]
    gpus = [
        (f"GPU {g['index']}", f"{g['name']}, {g['arch']}, {g['memory'] / 2**30:.0f} GiB") for g in report["devices"]
    ]
    facts += gpus or [("GPU", "none that torch can see")]
    files = ("routes file", report["config"]), ("tuned file", report["tuned_config"])
    print_table(("tileway", report["version"]), [*facts, *files])

    if cubins := report["cubins"]:
        archs = sorted({cubin["arch"] for cubin in cubins}, key=lambda arch: (int(arch[2:].rstrip("af")), arch))
        cells = {(cubin["name"], cubin["arch"]): status(cubin["ok"], bad="BROKEN") for cubin in cubins}
        names = dict.fromkeys(cubin["name"] for cubin in cubins)
        print_table(("cubin", *archs), ([name, *(cells.get((name, arch), "-") for arch in archs)] for name in names))
    if overrides := report["overrides"]:
        rows = ((entry["op"] or "all", entry["route"], entry["source"]) for entry in overrides)
        print_table(("override of", "route", "from"), rows)
    if entries := report["tuned"]:
        print_table(("tuned", "order", "for", "in use"), map(_tuned_cells, entries))
    print("\n".join(f"problem: {problem}" for problem in report["problems"]) or "No problems found.")


def _tuned_cells(entry: dict[str, Any]) -> tuple[str, ...]:
    made_for = f"{entry['gpu']}, tileway {entry['version']}"
    return entry["op"], ", ".join(entry["order"]), made_for, "yes" if entry["in_use"] else "no"
