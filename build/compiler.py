"""Finds nvcc, compiles one source for one chip, and judges what ptxas says about it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_SPILL = re.compile(r"Function properties for (\S+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads")
_REGISTERS = re.compile(r"Compiling entry function '(\S+)'.*?Used (\d+) registers", re.DOTALL)
# ptxas only remarks on these two, yet either undoes the schedule that a Hopper kernel was written for.
_LOST_SCHEDULE = re.compile(r"^.*(?:wgmma.*serialized|setmaxnreg.*ignored).*$", re.MULTILINE)


class BuildError(Exception):
    """A failure whose message says all that the person building needs."""


@dataclass(frozen=True)
class Cubin:
    """Compiled code, with all that the compiler printed while making it."""

    code: bytes
    log: str
    cached: bool

    def registers(self) -> dict[str, int]:
        """Registers per thread, by kernel."""
        return {kernel: int(count) for kernel, count in _REGISTERS.findall(self.log)}

    def remarks(self) -> list[str]:
        """The log without ptxas's routine statistics: warnings, mostly."""
        return [line for line in self.log.splitlines() if line.strip() and not re.match(r"ptxas info|.* spill ", line)]

    def defects(self) -> list[str]:
        """Reasons not to ship this code, although it compiled."""
        spills = [
            f"{function} spills registers: {stores} bytes stored, {loads} loaded"
            for function, stores, loads in _SPILL.findall(self.log)
            if int(stores) or int(loads)
        ]
        return spills + _LOST_SCHEDULE.findall(self.log)


class Compiler:
    """One nvcc and one set of flags, behind a cache that is keyed by content."""

    def __init__(self, includes: Sequence[Path], cache: Path, flags: Sequence[str]) -> None:
        self.includes, self.cache, self.flags = includes, cache, flags
        self.nvcc = find_nvcc()
        self.banner = _run([self.nvcc, "--version"])
        release = re.search(r"release (\d+\.\d+)", self.banner)
        if release is None:
            raise BuildError(f"{self.nvcc} --version names no CUDA release:\n{self.banner}")
        self.release = release[1]

    def compile(self, source: Path, arch: str, appendix: str) -> Cubin:
        """Compiles a source with more code at its end."""
        flags = ["-cubin", f"-arch=sm_{arch.removeprefix('sm')}", "-Xptxas=-v", *self.flags]
        entry = self.cache / f"{source.stem}.{arch}.{self._key(source, [*flags, appendix])}.cubin"
        log = entry.with_suffix(".log")
        cached = entry.is_file() and log.is_file()
        if not cached:
            with tempfile.TemporaryDirectory() as scratch:
                output, whole = Path(scratch, entry.name), Path(scratch, source.name)
                whole.write_text(f'#include "{source}"\n{appendix}\n', encoding="utf-8")
                printed = _run([self.nvcc, *flags, *(f"-I{each}" for each in self.includes), "-o", output, whole])
                write_atomically(entry, output.read_bytes())
                write_atomically(log, printed.encode())
        return Cubin(entry.read_bytes(), log.read_text(encoding="utf-8"), cached)

    def text(self, source: Path) -> str:
        """A source, followed by each header of this project that it reaches."""
        return b"\n".join(self._contents(source.resolve(), set())).decode()

    def _key(self, source: Path, flags: Sequence[str]) -> str:
        # nvcc takes more flags from these two variables.
        settings = (self.banner, flags, os.getenv("NVCC_PREPEND_FLAGS"), os.getenv("NVCC_APPEND_FLAGS"))
        digest = hashlib.sha256(repr(settings).encode())
        for content in self._contents(source.resolve(), set()):
            digest.update(hashlib.sha256(content).digest())
        return digest.hexdigest()[:24]

    def _contents(self, file: Path, seen: set[Path]) -> Iterator[bytes]:
        """The file, then each header of this project that it reaches. The toolkit's are covered by nvcc's version."""
        seen.add(file)
        content = file.read_bytes()
        yield content
        for name in _INCLUDE.findall(content):
            for folder in (file.parent, *self.includes):
                header = (folder / os.fsdecode(name)).resolve()
                if header.is_file() and header not in seen:
                    yield from self._contents(header, seen)


def find_nvcc() -> Path:
    """The nvcc that pip installed for this Python, or else the one in CUDA_HOME, or else the one on PATH."""
    folders = [Path(entry, "nvidia/cu13/bin") for entry in sys.path]
    if home := os.getenv("CUDA_HOME"):
        folders.append(Path(home, "bin"))
    found = shutil.which("nvcc", path=os.pathsep.join([*map(str, folders), *os.get_exec_path()]))
    if found is None:
        raise BuildError(
            "no nvcc in this Python's packages, in CUDA_HOME or on PATH. "
            "`make setup` installs the one that pyproject.toml pins."
        )
    return Path(found).resolve()  # nvcc looks for its parts beside the path that it was called by


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace", check=False
    )
    if done.returncode:
        raise BuildError(f"nvcc exited with {done.returncode}:\n{done.stdout.rstrip()}")
    return done.stdout
