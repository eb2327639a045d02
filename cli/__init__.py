"""The `tileway` command. Each command imports torch only once it runs, so that `--help` answers at once."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tileway import __version__
from tileway.cli import bench, comfyui, info, override, routes, run, smoke, tune
from tileway.cli.arguments import UsageError
from tileway.routing import RouteError

app = typer.Typer(
    help="Inspect, steer, check, time and tune tileway's attention kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(info.info)
app.command()(routes.routes)
app.add_typer(override.app, name="override")
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(smoke.smoke)
app.command()(bench.bench)
app.command()(tune.tune)
app.add_typer(comfyui.app, name="comfyui")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tileway {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 if all is well, 1 if something failed, 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path or a variable may hold any bytes
    try:
        app(argv, prog_name="tileway")
    except Exception as error:  # noqa: BLE001 (a user gets a message, never a traceback)
        kind = "" if isinstance(error, UsageError | RouteError) else f"{type(error).__name__}: "
        print(f"error: {kind}{error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
