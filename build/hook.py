"""The hatchling hook: compiles the cubins into the wheel, and tags it for any Python 3 on this processor."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LINKED_FOLDERS = ("src/tileway/cli", "src/tileway/kernels_triton")


class CubinHook(BuildHookInterface):  # type: ignore[type-arg]  # its parameters differ between hatchling releases
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.system() != "Linux":
            sys.exit("error: tileway builds and runs on Linux only")
        for link in LINKED_FOLDERS:
            # Where git makes no links it writes small text files, and the wheel would silently lack these packages.
            if not Path(self.root, link).is_dir():
                sys.exit(f"error: {link} must be a link to a folder. Clone with `git clone -c core.symlinks=true`.")
        if subprocess.run([sys.executable, Path(self.root, "build/cubins.py")], check=False).returncode:
            sys.exit("error: the kernels did not build, for the reasons above")
        build_data["artifacts"] += ["/src/tileway/cubins/*.cubin", "/src/tileway/cubins/manifest.json"]
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_28_{platform.machine()}"
