"""`tileway routes`."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tileway.cli.arguments import Json, Op, UsageError, from_the_command_line, operations
from tileway.cli.output import Cell, print_json, print_table, status
from tileway.routing import Operation, RouteError, active_overrides, devices, plan

if TYPE_CHECKING:
    import torch


class Dtype(enum.Enum):
    """torch's names, by their spelling on the command line."""

    bfloat16 = "bf16"
    float16 = "fp16"
    float32 = "fp32"


def routes(
    op: Op = None,
    arch: Annotated[
        str | None, typer.Option(help="Plan for cpu, sm80, sm90, sm100 or sm120 instead of this machine.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False, help="The type of the tensors.")] = Dtype.bfloat16,
    head_dim: Annotated[int, typer.Option(min=1, max=2**16, help="The head size.")] = 128,
    seq: Annotated[int, typer.Option(min=1, max=2**31, help="The number of tokens.")] = 32760,
    as_json: Json = False,
) -> None:
    """Show the route that each operation takes, and why the others refuse. Launches nothing."""
    with from_the_command_line():
        chip = None if arch is None else devices.parse_arch(arch)
    chosen = operations(op)
    active_overrides()  # An invalid override is one error, not one for each operation.

    import torch

    from tileway.measure.cases import cases_of
    from tileway.measure.site import default_device

    device = default_device()
    chip = chip or devices.chip_of(device)
    rows = []
    for operation in chosen:
        try:
            call, _ = operation.describe(**cases_of(operation).example(getattr(torch, dtype.name), head_dim, seq))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{operation.name} takes no such call: {error}") from error
        rows.append(_decide(operation, call, chip, device))
    if as_json:
        print_json(rows)
    else:
        title = f"{chip.arch}, {dtype.value}, head size {head_dim}, {seq} tokens"
        print_table(("operation", "route", "source", "why"), map(_cells, rows), title=title)
    raise typer.Exit(0 if all(row["route"] for row in rows) else 1)


def _decide(operation: Operation[Any], call: object, chip: devices.Chip, device: torch.device) -> dict[str, Any]:
    try:
        return asdict(plan(operation, call, chip, device))
    except RouteError as error:
        undecided = {"op": operation.name, "route": None, "arch": chip.arch, "source": None}
        return {**undecided, "refused": {}, "notes": [], "stages": [], "error": str(error)}


def _cells(row: dict[str, Any]) -> tuple[Cell, ...]:
    route = status(row["route"] is not None, row["route"], "none")
    return row["op"], route, row["source"] or "", "\n".join(_reasons(row))


def _reasons(row: dict[str, Any]) -> Iterator[str]:
    if "error" in row:
        yield row["error"]
    for route, reasons in row["refused"].items():
        yield f"{route} refuses: {'; '.join(reasons)}"
    yield from row["notes"]
    for stage in row["stages"]:
        if stage["route"] != row["route"]:
            yield f"its stage {stage['op']} runs on {stage['route']}"
