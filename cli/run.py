"""`tileway run`."""

from __future__ import annotations

import os
import signal
from typing import Annotated

import typer

from tileway.cli.arguments import UsageError, checked_override
from tileway.integrations.fastvideo import pass_on
from tileway.routing import variables


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="A program and its arguments.")],
    route: Annotated[
        list[str] | None, typer.Option(metavar="OP=ROUTE", help="Force a route. May be repeated.", show_default=False)
    ] = None,
    fastvideo: Annotated[
        bool, typer.Option("--fastvideo", help="Stand in for fastvideo_kernel, in the program and its workers.")
    ] = False,
) -> None:
    """Run a program under overrides. Its exit code and signals are its own."""
    environment = dict(os.environ)  # Taken first, since importing torch may add variables.
    for text in route or ():
        op, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--route is {text!r}, expected OP=ROUTE")
        op, value = checked_override(op, value)
        environment[variables.ROUTE_PREFIX + op.upper()] = value
    if fastvideo:
        pass_on(environment)

    # Python ignores these two, and the program would inherit that.
    ignored = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # The program takes over this process, so nothing stands between it and whoever signals or waits for it.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        raise UsageError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}") from error
