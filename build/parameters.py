"""Reads the layout of a kernel's parameters from its source, for the manifest. The launcher packs them by it.

The reading is no C++ parser: a struct's data members come first, and an array's length is a literal. So the compiler
has the last word, through a `static_assert` for every field.
"""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from nvrtc import BuildError

# Each type's code in Python's struct module.
_CODES = {"int": "i", "uint32_t": "I", "int64_t": "q", "uint64_t": "Q", "size_t": "Q", "float": "f"}
_POINTER = "Q"
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


@dataclass(frozen=True)
class Layout:
    """A type's size and alignment, and the offset and code of each scalar in it, by its C++ designator."""

    size: int
    alignment: int
    fields: dict[str, tuple[int, str]]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    layout: Layout

    def assertions(self) -> Iterator[str]:
        """C++ that compiles only if the layout is the compiler's."""
        yield f"static_assert(sizeof({self.type}) == {self.layout.size});"
        for field, (offset, _) in self.layout.fields.items():
            if field:
                # NVRTC has no offsetof. Its front end makes a constant of an address with __INTADDR__.
                yield f"static_assert(__INTADDR__(&(*({self.type}*)0){field}) == {offset});"

    def record(self) -> dict[str, object]:
        """Its entry in the manifest. The members of a `Params` go by their own names."""
        prefix = "" if self.type == "Params" else self.name
        fields = {(prefix + field).removeprefix("."): place for field, place in self.layout.fields.items()}
        return {"size": self.layout.size, "fields": fields}


def parameters(text: str) -> list[Parameter]:
    """The parameters that all kernels share in `text`, which is a source with its headers."""
    code = re.sub(r"//.*|\\\n|\b(?:const|volatile|__grid_constant__)\b", " ", text)
    signatures = {" ".join(found.split()) for found in re.findall(r"__global__[^{;]*\(([^()]*)\)\s*\{", code)}
    if len(signatures) != 1:
        raise BuildError(f"the kernels of a source must all take the same parameters, got {sorted(signatures)}")
    return [each for declaration in signatures.pop().split(",") for each in _declared(declaration, code)]


def _declared(declaration: str, code: str) -> Iterator[Parameter]:
    """Each name of a declaration such as `void *q, *k` or `Rows xs[3]`."""
    base, *_ = re.findall(r"\w+", declaration)
    for declarator in declaration.replace(base, "", 1).split(","):
        name, *lengths = re.findall(r"\w+", declarator)
        if not all(map(str.isdigit, lengths)):
            raise BuildError(f"cannot read the parameter `{declaration.strip()}`")
        if "*" in declarator:
            yield Parameter(name, "void*", _array(_scalar(_POINTER), lengths))
        elif base == "TensorMap":  # The driver encodes these, so a whole array of them is one run of bytes.
            size = _TENSOR_MAP_BYTES * math.prod(map(int, lengths))
            yield Parameter(name, base, Layout(size, _TENSOR_MAP_ALIGNMENT, {"": (0, f"{size}s")}))
        else:
            yield Parameter(name, base, _array(_named(base, code), lengths))


def _scalar(code: str) -> Layout:
    return Layout(struct.calcsize(code), struct.calcsize(code), {"": (0, code)})


def _array(element: Layout, lengths: list[str]) -> Layout:
    """With no lengths, the element itself."""
    indices = ["".join(f"[{at}]" for at in index) for index in product(*(range(int(each)) for each in lengths))]
    fields = {
        index + field: (rank * element.size + offset, code)
        for rank, index in enumerate(indices)
        for field, (offset, code) in element.fields.items()
    }
    return Layout(len(indices) * element.size, element.alignment, fields)


def _named(name: str, code: str) -> Layout:
    if name in _CODES:
        return _scalar(_CODES[name])
    if re.search(rf"\benum {name}\b", code):
        return _scalar(_CODES["int"])
    without_enums = re.sub(r"\benum \w+ \{[^}]*\};", "", code)
    found = re.search(rf"\bstruct {name} \{{(.*?)(?:\}};|__device__|template|static)", without_enums, re.DOTALL)
    if found is None:
        raise BuildError(f"a parameter holds a {name}, which is neither a plain struct nor one of {', '.join(_CODES)}")
    size, alignment, fields = 0, 1, {}
    for member in (each for declaration in found[1].split(";")[:-1] for each in _declared(declaration, code)):
        start = size + -size % member.layout.alignment
        for field, (offset, kind) in member.layout.fields.items():
            fields[f".{member.name}{field}"] = start + offset, kind
        size, alignment = start + member.layout.size, max(alignment, member.layout.alignment)
    return Layout(size + -size % alignment, alignment, fields)
