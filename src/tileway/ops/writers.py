"""Operators that write to their arguments, which may be views of a larger buffer."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

from torch import Tensor

from tileway.ops import library
from tileway.runtime import tracing


def _starts_its_storage(x: Tensor) -> bool:
    """A symbolic offset counts as not zero, so that asking adds no guard."""
    return isinstance(offset := x.storage_offset(), int) and offset == 0


def _same_layout(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())


# Inductor would drop a `clone`.
_opaque_copy = library.define("opaque_copy(Tensor x) -> Tensor", lambda x: _same_layout(x).copy_(x), _same_layout)


def define(name: str, schema: str, run: Callable[..., None], rewrite: Callable[..., bool] | None = None) -> Any:
    """Defines an operator that writes, and the twin that `torch.compile` calls to write views.

    Torch rebuilds a written view from its offset in the storage, which goes wrong if its base has an offset too. The
    twin takes the bases, and for each view its rank, its offset from the base, its shape and its strides.
    """
    operator = library.define(f"{name}({schema}) -> ()", run, lambda *_: None)
    places = tracing.written_arguments(operator)

    def run_in_bases(views: list[int], *values: Any) -> None:
        given, numbers = list(values), iter(views)
        for place in places:
            if (base := given[place]) is not None:
                rank, offset = islice(numbers, 2)
                shape, strides = tuple(islice(numbers, rank)), tuple(islice(numbers, rank))
                given[place] = base.as_strided(shape, strides, base.storage_offset() + offset)
        run(*given)

    twin = library.define(f"{name}_in_bases(SymInt[] views, {schema}) -> ()", run_in_bases, lambda *_: None)

    def trace(*values: Any) -> bool:
        if rewrite is not None and rewrite(*values):
            return True
        written = {place: values[place] for place in places if values[place] is not None}
        bases = {place: tracing.functional_base(x) for place, x in written.items()}
        if all(bases[place] is x and _starts_its_storage(x) for place, x in written.items()):
            return False
        # Inductor cannot write a view whose base is unknown in place, and its own copy may read the wrong memory.
        at_offsets = dict.fromkeys(x for x in bases.values() if not _starts_its_storage(x))
        copies = {x: _opaque_copy(x) for x in at_offsets if tracing.is_functional_view(x)}
        given, views = list(values), []
        for place, x in written.items():
            given[place] = copies.get(bases[place], bases[place])
            views += [x.dim(), x.storage_offset() - bases[place].storage_offset(), *x.shape, *x.stride()]
        twin(views, *given)
        for base, copy in copies.items():
            base.copy_(copy)
        return True

    tracing.when_functionalized(operator, library.home_of(operator), trace)
    tracing.refuse_wrong_copies(twin, library.home_of(twin))
    return operator
