"""NVRTC through ctypes. It turns CUDA C++ into a cubin with no nvcc, no host compiler and no GPU."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLED_BY_MAKE = ROOT / ".cache/compiler"


class BuildError(Exception):
    """A failure whose message says all that the person building needs."""


@dataclass(frozen=True)
class Nvrtc:
    """The compiler's packages in one folder, with the version of each."""

    folder: Path
    versions: dict[str, str]

    @property
    def release(self) -> str:
        """The CUDA release, such as "12.9"."""
        return self.versions["nvidia-cuda-nvrtc-cu12"].rpartition(".")[0]

    def compile(self, path: Path, code: bytes, flags: Sequence[str]) -> tuple[bytes, str]:
        """The cubin and the log of `code`, which counts as lying at `path`."""
        library, program = _load(self.folder / "nvidia/cuda_nvrtc/lib", self.release), c_void_p()
        includes = [f"-I{self.folder}/nvidia/{package}/include" for package in ("cuda_runtime", "cuda_cccl")]
        options = [os.fsencode(flag) for flag in (*flags, *includes)]
        _check(library, library.nvrtcCreateProgram(byref(program), code, bytes(path), 0, None, None))
        try:
            status = library.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
            log = _output(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            _check(library, status, log)
            return _output(library, program, "CUBIN"), log
        finally:
            library.nvrtcDestroyProgram(byref(program))


def find() -> Nvrtc:
    """The packages that pyproject.toml pins: where `make setup` put them, or else where an isolated build did.

    No other release will do, because torch installs one of its own under the same names.
    """
    pyproject = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    pins = dict(re.findall(r'"(nvidia-[\w-]+)==([\d.]+)"', pyproject))
    for folder in (INSTALLED_BY_MAKE, *map(Path, sys.path)):
        if all((folder / f"{name.replace('-', '_')}-{version}.dist-info").is_dir() for name, version in pins.items()):
            return Nvrtc(folder.resolve(), pins)
    wanted = " ".join(f"{name}=={version}" for name, version in pins.items())
    raise BuildError(
        f"the compiler is neither in {INSTALLED_BY_MAKE} nor among this Python's packages. Run `make setup`, or\n"
        f"pip install --upgrade --target {INSTALLED_BY_MAKE} {wanted}"
    )


@cache
def _load(folder: Path, release: str) -> ctypes.CDLL:
    # NVRTC opens its builtins by name. Loading them first keeps it from taking a copy on LD_LIBRARY_PATH.
    ctypes.CDLL(f"{folder}/libnvrtc-builtins.so.{release}")
    library = ctypes.CDLL(f"{folder}/libnvrtc.so.{release.partition('.')[0]}")
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _output(library: ctypes.CDLL, program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    _check(library, getattr(library, f"nvrtcGet{kind}Size")(program, byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(library, getattr(library, f"nvrtcGet{kind}")(program, buffer))
    return buffer.raw


def _check(library: ctypes.CDLL, status: int, log: str = "") -> None:
    if status:
        raise BuildError(f"{library.nvrtcGetErrorString(status).decode()}\n{log}".rstrip())
