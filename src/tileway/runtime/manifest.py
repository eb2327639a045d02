"""The cubins that ship in the wheel: which exist, which chip each serves, what they take, whether they are intact."""

from __future__ import annotations

import hashlib
import json
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

DIRECTORY = Path(__file__).parent.parent / "cubins"

_FORMAT = 1
_FIX = (
    "Reinstall the wheel file with `pip install --force-reinstall --no-deps FILE`, or run `make cubins` in a checkout"
)
_FIELDS = {"name": r"[\w/]+", "arch": r"sm\d{2,3}[af]?", "file": r"[\w.-]+\.cubin", "sha256": r"[0-9a-f]{64}"}

# The chips that run each arch's code. A cubin also runs on the later chips of its major version, unless its arch ends
# in "a". NVIDIA excepts Tegra (8.7, 10.1 and 11.0) from that rule, so only known chips are listed.
CHIPS = {
    "sm80": ((8, 0), (8, 6), (8, 9)),
    "sm90a": ((9, 0),),
    "sm100": ((10, 0), (10, 3)),
    "sm120": ((12, 0), (12, 1)),
}


class CubinError(RuntimeError):
    """A cubin that should be usable is missing, damaged, or refused by the driver."""


@dataclass(frozen=True)
class Entry:
    """One kernel, compiled for one family of chips."""

    name: str
    arch: str
    file: str
    sha256: str

    @property
    def path(self) -> Path:
        return DIRECTORY / self.file

    def read(self) -> bytes:
        """The cubin's bytes, with their checksum verified."""
        image = _read(self.path)
        if hashlib.sha256(image).hexdigest() != self.sha256:
            raise CubinError(f"{self.path} is damaged: its checksum differs from the manifest's. {_FIX}")
        return image


class Field(NamedTuple):
    """A scalar among a kernel's parameters, which count as lying end to end."""

    offset: int
    code: str  # of the struct module


class Parameters(NamedTuple):
    """What the kernels of a cubin take, as build/parameters.py recorded it."""

    sizes: tuple[int, ...]
    fields: dict[str, Field]  # by full name, such as "xs[1].strides.head"
    inside: dict[str, list[str]]  # for each field, struct and array, the fields that it consists of


def entries() -> tuple[Entry, ...]:
    """Every cubin that the build recorded. Raises `CubinError` if the manifest is missing or damaged."""
    with _reading() as manifest:
        return tuple(map(_entry, manifest["cubins"]))


def kernels(name: str) -> tuple[str, ...]:
    """The names of the kernels in a cubin, of which there is at least one."""
    with _reading() as manifest:
        names = manifest["kernels"][name]
        if not isinstance(names, list) or not names or not all(re.fullmatch(r"\w+", each, re.ASCII) for each in names):
            raise ValueError(f"the kernels of {name} are {names!r}")
        return tuple(names)


def parameters(name: str) -> Parameters:
    sizes, fields, inside = list[int](), {}, defaultdict(list)
    with _reading() as manifest:
        for parameter in manifest["parameters"][name]:
            for field, (offset, code) in parameter["fields"].items():
                if not 0 <= offset <= parameter["size"] - struct.calcsize(code):
                    raise ValueError(f"{field} lies outside the parameters of {name}")
                fields[field] = Field(sum(sizes) + offset, code)
                for end in re.finditer(r"[.\[]|$", field):
                    inside[field[: end.start()]].append(field)
            sizes.append(parameter["size"])
    return Parameters(tuple(sizes), fields, dict(inside))


def find(name: str, capability: tuple[int, int]) -> Entry | None:
    """The build of a kernel that runs on a chip, or None if there is none."""
    builds = (entry for entry in entries() if entry.name == name)
    return next((entry for entry in builds if capability in CHIPS.get(entry.arch, ())), None)


def unlisted(name: str) -> CubinError:
    """The error for a kernel that the manifest has for no chip at all, as after a stale or partial build."""
    return CubinError(f"{DIRECTORY / 'manifest.json'} lists no cubin named {name}. {_FIX}")


def cuda_version() -> Version:
    """The CUDA version that the cubins were built with."""
    with _reading() as manifest:
        return Version(manifest["cuda"])


def check_driver(supported: tuple[int, int] | None) -> None:
    """Raises `CubinError` unless a driver that supports this CUDA version (None: no driver) can load the cubins."""
    # A cubin holds no PTX, so any driver of its major version loads it.
    needed = cuda_version().major
    release = " (525 or newer)" if needed == 12 else ""
    if supported is None:
        raise CubinError(f"no NVIDIA driver was found. Install one that supports CUDA {needed}{release}")
    if supported[0] < needed:
        raise CubinError(
            f"the driver is too old: it supports CUDA {supported[0]}.{supported[1]} and the cubins need "
            f"CUDA {needed}. Update the NVIDIA driver{release}"
        )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise CubinError(f"{path} is missing. {_FIX}") from None
    except OSError as error:
        raise CubinError(f"{path} cannot be read: {error.strerror}. {_FIX}") from error


@contextmanager
def _reading() -> Iterator[Any]:
    """Yields the manifest, and reports it as damaged if the block cannot make sense of it."""
    path = DIRECTORY / "manifest.json"
    try:
        manifest = json.loads(_read(path))
        if manifest["version"] != _FORMAT:
            raise CubinError(f"{path} has version {manifest['version']!r}, expected {_FORMAT}. {_FIX}")
        Version(manifest["cuda"])
        yield manifest
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error) as error:
        raise CubinError(f"{path} is damaged ({type(error).__name__}: {error}). {_FIX}") from error


def _entry(cubin: dict[str, object]) -> Entry:
    fields = {}
    for field, form in _FIELDS.items():
        value = cubin[field]
        if not isinstance(value, str) or not re.fullmatch(form, value, re.ASCII):
            raise ValueError(f"a cubin's {field} is {value!r}")
        fields[field] = value
    return Entry(**fields)
