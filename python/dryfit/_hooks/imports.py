"""Patching libraries when, and only if, they are imported."""

import sys
from collections.abc import Callable
from importlib import machinery
from types import ModuleType
from typing import Any

from dryfit._hooks.patches import Patches

Callback = Callable[[Any], None]

# The modules that are being imported, with the callbacks that were added meanwhile. A virtual GPU may open in the
# middle of one, as soon as it has imported torch.
_unfinished: dict[str, list[Callback]] = {}


class ModuleSearch:
    """Finds the loaded modules whose attributes pass a test. There are thousands, so it looks only after imports."""

    def __init__(self, test: Callable[[dict[str, Any]], bool]) -> None:
        self._test = test
        self._loaded: dict[str, ModuleType] = {}
        self._found: list[ModuleType] = []

    def __call__(self) -> list[ModuleType]:
        if (loaded := sys.modules.copy()) != self._loaded:
            # Not through getattr, which would wake lazy modules.
            self._found = [each for each in loaded.values() if type(each) is ModuleType and self._test(vars(each))]
            self._loaded = loaded
        return self._found


_extensions = ModuleSearch(
    lambda names: isinstance(names.get("__loader__"), machinery.ExtensionFileLoader) and "__file__" in names
)


class ImportHooks:
    """It patches Python's loaders. A finder in sys.meta_path would miss the modules that an earlier finder takes, and
    those that are loaded by their path, as torch's C++ extensions are."""

    def __init__(self, patches: Patches) -> None:
        self._by_name: dict[str, list[Callback]] = {}
        self._for_extensions: list[Callback] = []
        for loader in (machinery.SourceFileLoader, machinery.ExtensionFileLoader):
            patches.set(loader, "exec_module", self._hooked(loader))

    def after(self, name: str, callback: Callback) -> None:
        """Calls back with the module: now if it is loaded, or else whenever it has been."""
        if name in _unfinished:
            _unfinished[name].append(callback)
        elif sys.modules.get(name) is not None:  # None there blocks its import.
            callback(sys.modules[name])
        else:
            self._by_name.setdefault(name, []).append(callback)

    def after_each_extension(self, callback: Callback) -> None:
        """Calls back with each compiled module that is loaded, and with those that follow."""
        for module in _extensions():
            callback(module)
        self._for_extensions.append(callback)

    def _hooked(self, loader_class: Any) -> Callable[[Any, ModuleType], None]:
        execute = loader_class.exec_module
        for_each = self._for_extensions if loader_class is machinery.ExtensionFileLoader else []

        def exec_module(loader: Any, module: ModuleType) -> None:
            name = module.__name__
            _unfinished.setdefault(name, [])
            try:
                execute(loader, module)
            finally:
                added = _unfinished.pop(name, ())
            # They stay, because an import that one of them fails may be tried again.
            for callback in [*self._by_name.get(name, ()), *added, *for_each]:
                callback(sys.modules.get(name, module))

        return exec_module
