"""Checks the rows of the manifest against each library as it is imported, and installs them."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dryfit import _errors
from dryfit._hooks import manifest
from dryfit._hooks.rows import Adapt, InCudaBuilds, Library, Row

_ABOUT_THE_GPU = re.compile("cuda|gpu|bf16|tf32|flash")

_Report = Callable[[str], None]
_Install = Callable[[Any, Row, Any, list[str]], None]
"""It gets the context, a row, the row's module, and those of its targets that the module lacks."""


def adapt_process(process: Any) -> None:
    """For one Python process of a user's command."""

    def stop(text: str) -> None:
        text += " The run was stopped, because that patch keeps it from changing anything."
        print(f"dryfit: {text}", file=sys.stderr, flush=True)
        process.warn(text)
        process.stop(fails=True)

    for library in manifest.LIBRARIES:
        os.environ.update({name: value.format(folder=process.folder) for name, value in library.environment.items()})
        _watch(process, library, library.guards, stop, _install)
        _watch(process, library, library.in_command, process.warn, _install)
        if process.is_virtual:  # The virtual GPU installs these. It could only raise an error, which scripts catch.
            _watch(process, library, library.savers, stop, lambda *_: None)


def prepare_gpu(front: Any) -> None:
    """For a virtual GPU that is opening, before it patches anything."""
    for library in manifest.LIBRARIES:
        _watch(front, library, library.patched_elsewhere, front.gpu.warn, _fill_gaps)


def adapt_gpu(front: Any) -> None:
    """For a virtual GPU that has patched torch."""

    def stop(text: str) -> NoReturn:
        raise _errors.Error(f"{text} Without that patch, made-up weights could overwrite real ones.")

    for library in manifest.LIBRARIES:
        _forget_cached_answers(library)
        front.patches.callback(_forget_cached_answers, library)
        _watch(front, library, library.savers, stop, _install)
        _watch(front, library, library.on_gpu, front.gpu.warn, _install)


def owner_of(module: Any, target: str) -> tuple[Any, str]:
    """The object that should have the last name of a dotted target, or None; and that name."""
    *path, name = target.split(".")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), path, module), name


def _exists(module: Any, target: str) -> bool:
    owner, name = owner_of(module, target)
    return owner is not None and hasattr(owner, name)


def _watch(context: Any, library: Library, rows: Sequence[Row], report: _Report, install: _Install) -> None:
    def lacks(row: Row, what: str) -> None:
        version = _version_of(row.module.partition(".")[0])
        if not (version is None or _may_lack(row, version)):
            report(
                f"{library.package} {version or '(of unknown version)'} has no {what}, which dryfit patches. Update "
                f"dryfit, or install a release of {library.package} from {library.oldest} to {library.newest}."
            )

    def on_import(row: Row, module: Any) -> None:
        missing = [target for target in row.targets() if not _exists(module, target)]
        for target in missing:
            lacks(row, f"{row.module}.{target}")
        try:
            install(context, row, module, missing)
        except (AttributeError, ImportError) as error:  # Adapters also read names that they do not patch.
            lacks(row, f"{error.name or error} for {row.module}")

    def look_for_modules(package: Any) -> None:
        """A module that has moved is never imported, so nothing else would notice."""
        for row in rows:
            top, *parts = row.module.split(".")
            if top == library.package and row.module not in sys.modules:
                paths = [os.path.join(folder, *parts) for folder in vars(package).get("__path__", ())]
                if not any(os.path.isdir(path) or os.path.isfile(path + ".py") for path in paths):
                    lacks(row, row.module)

    for row in rows:
        context.imports.after(row.module, functools.partial(on_import, row))
    if rows:
        context.imports.after(library.package, look_for_modules)


def _install(context: Any, row: Row, module: Any, missing: list[str]) -> None:
    if not isinstance(row, Adapt):
        for target in row.targets():
            if target not in missing:
                row.patch(context, *owner_of(module, target))
    elif not missing:
        row.run(context, module)


def _fill_gaps(context: Any, _row: Row, module: Any, missing: list[str]) -> None:
    """Gives our code something to replace. torch's CPU build lacks all of CUDA's functions, for one."""

    def absent(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise _errors.Error(f"{module.__name__} lacks {', '.join(missing)}.")

    for owner, name in (owner_of(module, target) for target in missing):
        if owner is not None:
            context.patches.create(owner, name, absent)


def _version_of(name: str) -> str | None:
    """None if the package is a user's own, such as a kernels.py, that only has the library's name."""
    package = sys.modules.get(name)
    if version := getattr(package, "__version__", None):
        return str(version)
    if not (file := getattr(package, "__file__", None)) or _errors.is_users(file):
        return None
    from importlib import metadata  # It is slow to import.

    return next((found.version for found in metadata.distributions(name=name)), "")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _may_lack(row: Row, version: str) -> bool:
    release = _release(version)
    is_outside = release < _release(row.since) or (bool(row.until) and release >= _release(row.until))
    is_built_without = isinstance(row, InCudaBuilds) and not sys.modules["torch"]._C._has_cuda
    return row.optional or is_built_without or (bool(release) and is_outside)


def _forget_cached_answers(library: Library) -> None:
    for module in filter(None, map(sys.modules.get, library.caching_modules)):
        for name, function in vars(module).items():
            if _ABOUT_THE_GPU.search(name) and hasattr(type(function), "cache_clear"):
                function.cache_clear()
