"""Compiles the kernels in the build list into src/tileway/cubins/ and writes their manifest.

It needs only the standard library and the NVRTC that pyproject.toml pins: no host compiler, CUDA toolkit or GPU.
"""

import argparse
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nvrtc
from compiler import Compiler, Cubin, write_atomically
from kernels import ARCHS, SOURCES
from nvrtc import ROOT, BuildError
from parameters import parameters

KERNELS = ROOT / "kernels_cuda"
INCLUDES = (KERNELS / "include", KERNELS, ROOT / "build/include")
CACHE = ROOT / ".cache/cubins"
OUTPUT = ROOT / "src/tileway/cubins"
MANIFEST = OUTPUT / "manifest.json"
# There is no fast math: a kernel asks for each approximation by name. A function without a mark is device code.
FLAGS = ("-std=c++17", "-default-device")


@dataclass(frozen=True)
class Target:
    """One source for one chip."""

    source: Path
    arch: str

    @property
    def name(self) -> str:
        return str(self.source.relative_to(KERNELS).with_suffix(""))

    @property
    def file(self) -> str:
        return f"{self.name.replace('/', '-')}.{self.arch}.cubin"


def listed_targets() -> list[Target]:
    sources = [Path(line) for line in SOURCES]
    for source in sources:
        if source.parts[0] not in ARCHS:
            raise BuildError(f"build/kernels.py: {source} is in none of the folders {', '.join(ARCHS)}")
    return [Target(KERNELS / source, arch) for source in sources for arch in ARCHS[source.parts[0]]]


def choose(targets: Sequence[Target], names: Sequence[str]) -> list[Target]:
    known = sorted({target.name for target in targets})
    if unknown := [name for name in names if not any(Path(each).is_relative_to(name) for each in known)]:
        raise BuildError(f"not in build/kernels.py: {', '.join(unknown)}. The kernels are: {', '.join(known)}")
    chosen = [target for target in targets if not names or any(map(Path(target.name).is_relative_to, names))]
    if missing := sorted({str(target.source) for target in chosen if not target.source.is_file()}):
        raise BuildError(f"in build/kernels.py, but missing: {', '.join(missing)}")
    return chosen


def compile_one(compiler: Compiler, target: Target) -> Cubin:
    assertions = (line for parameter in parameters(compiler.text(target.source)) for line in parameter.assertions())
    return compiler.compile(target.source, target.arch, "\n".join(assertions))


def compile_all(compiler: Compiler, targets: Sequence[Target], verbose: bool) -> dict[Target, Cubin]:
    """Tries every target, so that one run shows every failure."""
    cubins, failures = {}, []
    with ProcessPoolExecutor(min(len(targets), len(os.sched_getaffinity(0)))) as pool:
        jobs = {target: pool.submit(compile_one, compiler, target) for target in targets}
        for target, job in jobs.items():
            try:
                cubins[target] = cubin = job.result()
            except BuildError as error:
                failures.append(f"{target.file}: {error}")
            else:
                report(target, cubin, verbose)
                failures += [f"{target.file}: {defect}" for defect in cubin.defects()]
    if failures:
        raise BuildError("\n".join(failures))
    return cubins


def report(target: Target, cubin: Cubin, verbose: bool) -> None:
    if cubin.cached and not verbose:
        return
    lines = [f"{target.file}: {len(cubin.code) / 1024:.0f} KiB{' (cached)' if cubin.cached else ''}"]
    if verbose:
        lines += [f"  {count:3} registers  {kernel}" for kernel, count in sorted(cubin.registers().items())]
    print(*lines, *cubin.remarks(), sep="\n", flush=True)


def recorded(release: str) -> tuple[dict[str, str], dict[str, Any], dict[str, Any]]:
    """An earlier run's checksums by file, and its kernels and parameters by name, unless it used another CUDA."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads(MANIFEST.read_bytes())
        if manifest["cuda"] == release:
            checksums = {entry["file"]: entry["sha256"] for entry in manifest["cubins"]}
            return checksums, manifest["kernels"], manifest["parameters"]
    return {}, {}, {}


def publish(compiler: Compiler, targets: Sequence[Target], cubins: dict[Target, Cubin]) -> None:
    """Writes the new cubins, keeps the earlier ones that are still in the build list, and removes the rest."""
    checksums, kernels, layouts = recorded(compiler.nvrtc.release)
    for target, cubin in cubins.items():
        write_atomically(OUTPUT / target.file, cubin.code)
        checksums[target.file] = hashlib.sha256(cubin.code).hexdigest()
        kernels[target.name] = sorted(cubin.registers())
        layouts[target.name] = [parameter.record() for parameter in parameters(compiler.text(target.source))]
    built = [target for target in targets if target.file in checksums]
    manifest = {
        "version": 1,
        "cuda": compiler.nvrtc.release,
        "cubins": [
            {"name": target.name, "arch": target.arch, "file": target.file, "sha256": checksums[target.file]}
            for target in built
        ],
        "kernels": {target.name: kernels[target.name] for target in built},
        "parameters": {target.name: layouts[target.name] for target in built},
    }
    write_atomically(MANIFEST, f"{json.dumps(manifest)}\n".encode())
    for stale in set(OUTPUT.glob("*.cubin")) - {OUTPUT / target.file for target in built}:
        stale.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="cubins or folders, as in sm90/qat (default: all)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the registers that each kernel uses")
    parser.add_argument("--lineinfo", action="store_true", help="keep source lines, for profilers and the sanitizer")
    options = parser.parse_args()
    try:
        targets = listed_targets()
        chosen = choose(targets, options.names)
        compiler = Compiler(nvrtc.find(), INCLUDES, CACHE, (*FLAGS, "-lineinfo") if options.lineinfo else FLAGS)
        cubins = compile_all(compiler, chosen, options.verbose)
        publish(compiler, targets, cubins)
    except (BuildError, BrokenExecutor, OSError) as error:
        sys.exit(f"error: {error}")
    compiled = sum(not cubin.cached for cubin in cubins.values())
    used = f"NVRTC {compiler.nvrtc.release} in {compiler.nvrtc.folder}"
    print(f"{compiled} compiled, {len(cubins) - compiled} cached; {used}")


if __name__ == "__main__":
    main()
