"""`tileway comfyui`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from tileway.cli.arguments import UsageError
from tileway.cli.output import note

app = typer.Typer(help="Set up the nodes for ComfyUI.", no_args_is_help=True)

NODES = "custom_nodes"
FILE = "tileway_nodes.py"
# Every release knows its own loader, and an earlier one's, by this line. So it must not change.
MARK = "# Written by `tileway comfyui install`. Delete this file to remove the nodes.\n"
LOADER = f"""{MARK}import sys

try:
    from tileway.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except ImportError as error:
    raise ImportError(f"tileway must be installed for ComfyUI's Python, {{sys.executable}}: {{error}}") from error

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
"""


@app.command()
def install(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help=f"ComfyUI's folder, which holds {NODES}/.", show_default=False)
    ],
) -> None:
    """Write the file that makes ComfyUI load the nodes from this package."""
    folder = folder.expanduser().resolve()
    if not _is_comfyui(folder):
        raise UsageError(_why_not(folder))
    loader = folder / NODES / FILE
    written = _written(loader)
    if written == LOADER:
        print(f"{loader} is up to date")
        return
    loader.parent.mkdir(exist_ok=True)
    loader.write_text(LOADER, encoding="utf-8")
    print(f"{'wrote' if written is None else 'updated'} {loader}")
    note(f"Restart ComfyUI. It must run on a Python that has tileway, as {sys.executable} does.")


def _is_comfyui(folder: Path) -> bool:
    """A folder given to ComfyUI's `--base-directory` has the nodes' folder and no source. A checkout may lack it."""
    return (folder / NODES).is_dir() or ((folder / "comfy").is_dir() and (folder / "folder_paths.py").is_file())


def _why_not(folder: Path) -> str:
    if not folder.is_dir():
        return f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist"
    meant = next(filter(_is_comfyui, (folder / "ComfyUI", *folder.parents[:2])), None)
    return f"{folder} is no ComfyUI: it has no {NODES}/" + (f". Did you mean {meant}?" if meant else "")


def _written(loader: Path) -> str | None:
    """What an earlier install wrote there, or None if the name is free."""
    if not loader.is_symlink():
        if not loader.exists():
            return None
        if loader.is_file() and (text := loader.read_text(encoding="utf-8", errors="replace")).startswith(MARK):
            return text
    raise FileExistsError(f"{loader} was not written by tileway, and is left as it is: move it away first")
