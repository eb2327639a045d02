"""`tileway override`."""

from __future__ import annotations

from typing import Annotated

import typer

from tileway.cli.arguments import Json, checked_override, operations
from tileway.cli.output import print_json, print_table
from tileway.routing import config

app = typer.Typer(help="Edit the overrides that are kept in routes.toml.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="OP", help="An operation.", show_default=False)]


@app.command("set")
def set_route(
    op: Name,
    route: Annotated[str, typer.Argument(metavar="ROUTE", help="One of its routes, or auto.", show_default=False)],
    as_json: Json = False,
) -> None:
    """Force the route of an operation and its stages, in every process."""
    config.set_route(*checked_override(op, route))
    list_routes(as_json)


@app.command("unset")
def unset_route(op: Name, as_json: Json = False) -> None:
    """Let an operation choose its route again."""
    operations()  # Without their names, an override outside [routes] would pass for a key of the user's own.
    if not config.unset_route(op):
        operations(op)  # A name that is neither in the file nor an operation is a typo.
    list_routes(as_json)


@app.command("list")
def list_routes(as_json: Json = False) -> None:
    """Show the overrides in the file. `tileway info` adds those of the environment."""
    operations()
    saved = config.read()
    if as_json:
        print_json(saved)
    elif saved:
        print_table(("operation", "route"), saved.items(), title=str(config.path()))
    else:
        print(f"No overrides in {config.path()}")
