"""Compiles one source for one chip, caches the result, and judges what ptxas says about it."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nvrtc import Nvrtc

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_SPILL = re.compile(r"Function properties for (\S+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads")
_REGISTERS = re.compile(r"Compiling entry function '(\S+)'.*?Used (\d+) registers", re.DOTALL)
# ptxas only remarks on these two, yet either undoes the schedule that a Hopper kernel was written for.
_LOST_SCHEDULE = re.compile(r"^.*(?:wgmma.*serialized|setmaxnreg.*ignored).*$", re.MULTILINE)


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
        silence = [] if self.registers() else ["ptxas reported on no kernel, so a spill would go unseen"]
        return silence + spills + _LOST_SCHEDULE.findall(self.log)


@dataclass(frozen=True)
class Compiler:
    """NVRTC and one set of flags, behind a cache that is keyed by content."""

    nvrtc: Nvrtc
    includes: Sequence[Path]
    cache: Path
    flags: Sequence[str]

    def compile(self, source: Path, arch: str, appendix: str) -> Cubin:
        """Compiles a source with more code at its end."""
        # Where there is a driver, NVRTC has a cache of its own, and a hit in it would not run ptxas for its report.
        flags = [f"-arch=sm_{arch.removeprefix('sm')}", "--ptxas-options=-v", "--no-cache", *self.flags]
        entry = self.cache / f"{source.stem}.{arch}.{self._key(source, [*flags, appendix])}.cubin"
        log = entry.with_suffix(".log")
        cached = entry.is_file() and log.is_file()
        if not cached:
            code = source.read_bytes() + f"\n{appendix}\n".encode()
            cubin, printed = self.nvrtc.compile(source, code, [*flags, *(f"-I{each}" for each in self.includes)])
            write_atomically(entry, cubin)
            write_atomically(log, printed.encode())
        return Cubin(entry.read_bytes(), log.read_text(encoding="utf-8"), cached)

    def text(self, source: Path) -> str:
        """A source, followed by each header of this project that it reaches."""
        return b"\n".join(self._contents(source.resolve(), set())).decode()

    def _key(self, source: Path, flags: Sequence[str]) -> str:
        digest = hashlib.sha256(repr((self.nvrtc.versions, flags)).encode())
        for content in self._contents(source.resolve(), set()):
            digest.update(hashlib.sha256(content).digest())
        return digest.hexdigest()[:24]

    def _contents(self, file: Path, seen: set[Path]) -> Iterator[bytes]:
        """The file, then each header of this project that it reaches. CUDA's are covered by their versions."""
        seen.add(file)
        content = file.read_bytes()
        yield content
        for name in _INCLUDE.findall(content):
            for folder in (file.parent, *self.includes):
                header = (folder / os.fsdecode(name)).resolve()
                if header.is_file() and header not in seen:
                    yield from self._contents(header, seen)


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
