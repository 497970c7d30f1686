"""Builds the native step as Headway is installed. Without a compiler, the install goes on without it."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeStep(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        native = runpy.run_path(str(Path(self.root, "control_plane/native_build.py")))
        try:
            paths = native["build"]()
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"{native['NOT_BUILT']} ({error})")
            return
        build_data["artifacts"] += [str(path.relative_to(self.root)) for path in paths]
        # It is loaded with ctypes, so it suits every Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
