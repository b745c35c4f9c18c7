"""Compiles the runtime into the package, so that loading a model needs no compiler."""

import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RuntimeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from harness.errors import MachineError
        from harness.runtime.building import build_into_package

        try:
            library = build_into_package()
        except MachineError as error:
            self.app.display_warning(f"The runtime will be compiled when first used. {error}")
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
            build_data["artifacts"].append(str(library.relative_to(Path(self.root).resolve())))
