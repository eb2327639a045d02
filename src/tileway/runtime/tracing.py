"""Steers `torch.compile` around its mistakes with written tensors that lie inside a larger buffer.

Every torch from 2.8 to 2.16 makes some of them, in silence. The private names here have no public counterpart.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import functional_tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental import proxy_tensor


def when_functionalized(operator: Any, library: torch.library.Library, rewrite: Callable[..., bool]) -> None:
    """Lets `rewrite` trace other calls in place of an operator that returns nothing. It returns whether it did.

    `torch.compile` functionalizes after Dynamo, where storages and offsets can be seen. Export keeps the operator.
    """

    def rule(mode: Any, _: object, types: Any, args: Any, kwargs: Any) -> Any:
        with mode:
            if not mode.export and rewrite(*args):
                return None
        return mode.__torch_dispatch__(operator, types, args, kwargs)

    torch.library.register_torch_dispatch(operator, functional_tensor.FunctionalTensorMode, rule, lib=library)


def functional_base(x: Tensor) -> Tensor:
    """The tensor of the graph that `x` is a view of, or else `x`. The search ends at a view that changes the dtype."""
    base: Tensor | None = getattr(x, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else x._base
    return x if base is None or base.dtype != x.dtype else base


def is_functional_view(x: Tensor) -> bool:
    """Whether the graph made `x` as a view of another tensor."""
    return isinstance(x, functional_tensor.FunctionalTensor) and not x.is_base_tensor()


def share_functional_storage(x: Tensor, y: Tensor) -> bool:
    first, second = (
        torch._from_functional_tensor(each.elem) if isinstance(each, functional_tensor.FunctionalTensor) else each
        for each in (x, y)
    )
    return _storage_id(first) == _storage_id(second)


def written_arguments(operator: Any) -> dict[int, str]:
    """The names of the arguments that an operator writes, by their places."""
    return {place: each.name for place, each in enumerate(operator._schema.arguments) if each.alias_info}


def refuse_wrong_copies(operator: Any, library: torch.library.Library) -> None:
    """Raises where Inductor would give the operator a copy of the wrong memory to write.

    Inductor copies a written input if it cannot write it in place. Before torch 2.13 that copy counts the input's
    storage offset twice. Only Inductor may trace this operator bare, and its arguments are then placeholders or copies.
    """

    def rule(mode: Any, _: object, types: Any, args: Any, kwargs: Any) -> Any:
        for place, name in written_arguments(operator).items():
            x = args[place]
            if (
                x is not None
                and proxy_tensor.get_proxy_slot(x, mode.tracer).proxy.node.op != "placeholder"
                and x.storage_offset()
            ):
                raise RuntimeError(
                    f"Inductor cannot write {name} in place here, and in torch {torch.__version__} it would copy the "
                    f"wrong memory, because {name} comes from an input that starts inside a larger buffer. Pass the "
                    "whole buffer to the compiled function and take the views inside it, or use torch 2.13 or later"
                )
        return mode.__torch_dispatch__(operator, types, args, kwargs)

    if torch.__version__ < "2.13":
        torch.library.register_torch_dispatch(operator, proxy_tensor.ProxyTorchDispatchMode, rule, lib=library)


def guard_offsets(*written: Tensor) -> None:
    """Under Dynamo, ties the graph to how overlapping inputs lie in one storage, if these tensors are in it.

    Torch replaces such inputs by views of their base at the offsets that it traced, but neither guards on those offsets
    nor keys its disk cache by them. A call with another layer's slices would write the first layer's.
    """
    if is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        for x in written:  # noqa: B007
            comptime(_guard_offsets_around_x)


def _guard_offsets_around_x(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    storage = _storage_id(context.get_local("x").as_fake())
    inputs = (node.meta["grapharg"] for node in output.root_tracer.graph.find_nodes(op="placeholder"))
    sharing = [each for each in inputs if each.fake_tensor is not None and _storage_id(each.fake_tensor) == storage]
    if output.export or storage is None or len(sharing) < 2:
        return
    guards: Any = torch._C._dynamo.guards
    places = sorted(guards.compute_overlapping_tensors([each.example for each in sharing], symbolic=False))
    for each in (sharing[place] for place in places):
        offset = TensorPropertySource(each.source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
        install_guard(each.source.make_guard(_same_storage_as(sharing[places[0]].source)))
        # This node does nothing, but the disk cache's key includes the graph's code.
        base = each.example._base
        layout = each.example.storage_offset(), *(() if base is None else (*base.shape, *base.stride()))
        context.graph().call_function(add, (str(layout), ""))


def _same_storage_as(first: Any) -> Callable[[Any, Any], None]:
    def add_guard(builder: Any, guard: Any) -> None:
        sources = first, guard.originating_source
        for source in sources:
            builder.get_guard_manager_from_source(source)
        names = (each.name() if callable(each.name) else each.name for each in sources)  # Older releases have a method.
        code = " == ".join(f"{name}.untyped_storage()._cdata" for name in names)
        builder.add_python_lambda_leaf_guard_to_root([code], [code])

    return add_guard


def _storage_id(x: Tensor) -> int | None:
    return int(x.untyped_storage()._cdata) if torch._C._has_storage(x) else None
