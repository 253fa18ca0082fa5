"""All that dryfit knows about other libraries: one module for each, which defines `library`.

Every Python process of a user's command imports them all as it starts. So they import torch, `_C` and their own library
only inside their functions.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dryfit._hooks.imports import ImportHooks
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

    GpuHook = Callable[[Front, Any], None]
    CommandHook = Callable[[Process, Any], None]

_ABOUT_THE_GPU = re.compile("cuda|gpu|bf16|tf32|flash")


@dataclasses.dataclass
class Library:
    package: str
    newest_known: str
    """The newest release, as MAJOR.MINOR, that the hooks were checked against."""
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    """Set as each Python process of a command starts. "{folder}" is a folder that is deleted after the run."""
    caching_modules: tuple[str, ...] = ()
    """These remember answers about the GPU, which must not pass between the virtual one and the machine's own."""
    gpu_hooks: list[tuple[str, GpuHook]] = dataclasses.field(default_factory=list)
    command_hooks: list[tuple[str, CommandHook]] = dataclasses.field(default_factory=list)

    def on_gpu(self, module: str) -> Callable[[GpuHook], None]:
        """Decorates `hook(front, module)`, which runs once a virtual GPU is open and the module is imported."""
        return lambda hook: self.gpu_hooks.append((module, hook))

    def in_command(self, module: str) -> Callable[[CommandHook], None]:
        """Decorates `hook(process, module)`, which runs when a process of a user's command imports the module."""
        return lambda hook: self.command_hooks.append((module, hook))

    def install_on_gpu(self, front: Front) -> None:
        self._forget_cached_answers()
        front.patches.callback(self._forget_cached_answers)
        self._install(self.gpu_hooks, front, front.imports, front.gpu.warn)

    def install_in_command(self, process: Process) -> None:
        self._install(self.command_hooks, process, process.imports, process.warn)

    def _install(self, hooks: list[Any], context: object, imports: ImportHooks, warn: Callable[[str], None]) -> None:
        def run(hook: Callable[[Any, Any], None], module: Any) -> None:
            try:
                hook(context, module)
            except AttributeError as error:
                self.report_missing(f"{error.name} in {module.__name__}", warn)

        def look_for_modules(package: Any) -> None:
            for name in (name for name in dict(hooks) if name.partition(".")[0] == self.package):
                path = os.path.join(os.path.dirname(package.__file__), *name.split(".")[1:])
                if not (name in sys.modules or os.path.isdir(path) or os.path.isfile(path + ".py")):
                    self.report_missing(name, warn)

        for name, hook in hooks:
            imports.after(name, functools.partial(run, hook))
        imports.after(self.package, look_for_modules)

    def report_missing(self, target: str, warn: Callable[[str], None]) -> None:
        """A release that we know may simply lack the feature. A newer one has probably moved it."""
        version = str(getattr(sys.modules.get(self.package), "__version__", ""))
        if _release(version) > _release(self.newest_known):
            warn(
                f"{self.package} {version} is newer than dryfit knows ({self.newest_known}), and has no {target} for "
                f"dryfit to adapt. Update dryfit, or install {self.package} {self.newest_known}."
            )

    def _forget_cached_answers(self) -> None:
        for module in filter(None, map(sys.modules.get, self.caching_modules)):
            for name, function in vars(module).items():
                if _ABOUT_THE_GPU.search(name) and hasattr(type(function), "cache_clear"):
                    function.cache_clear()


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@functools.cache
def libraries() -> list[Library]:
    return [importlib.import_module(f"{__name__}.{found.name}").library for found in pkgutil.iter_modules(__path__)]
