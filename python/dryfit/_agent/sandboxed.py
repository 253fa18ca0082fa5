"""Makes up for what is different about files and TLS in a sandbox."""

import contextlib
import errno
import os
import shutil
import zlib
from collections.abc import Callable
from typing import Any

from dryfit._hooks.process import Process

_BLOCK_BYTES = 512
_CHUNK_BYTES = 1 << 20


def _across_layers(call: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
    """The sandbox may be several file systems where the machine has one, and an overlay cannot rename an old folder."""
    try:
        call(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(name.endswith("dir_fd") and options[name] for name in options):
            raise
        is_folder = os.path.isdir(src) and not os.path.islink(src)
        if call.__name__ != "link":
            with contextlib.suppress(FileNotFoundError):
                (os.rmdir if is_folder else os.unlink)(dst)
        if is_folder:
            shutil.copytree(src, dst, symlinks=True)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
        if call.__name__ != "link":
            (shutil.rmtree if is_folder else os.unlink)(src)


def _copy_with_holes(copyfile: Callable[..., Any], src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
    """A checkpoint without contents takes no room, but an ordinary copy of it would."""
    status = os.stat(src, follow_symlinks=follow_symlinks)
    has_holes = status.st_size > status.st_blocks * _BLOCK_BYTES + _CHUNK_BYTES
    if not has_holes or (os.path.exists(dst) and os.path.samefile(src, dst)):
        return copyfile(src, dst, follow_symlinks=follow_symlinks)
    with open(src, "rb", buffering=0) as source, open(dst, "wb") as copy:
        copy.truncate(status.st_size)
        try:
            while copy.seek(start := source.seek(source.tell(), os.SEEK_DATA)) < status.st_size:
                end = source.seek(start, os.SEEK_HOLE)
                source.seek(start)
                copy.write(source.read(min(end - start, _CHUNK_BYTES)))
        except OSError as error:
            if error.errno != errno.ENXIO:  # That one says that no data is left.
                raise
    return dst


def _trust_the_gate(process: Process, ssl: Any) -> None:
    """A client with certificates of its own trusts the gate's too, and the gate checks servers against the client's."""
    load = ssl.SSLContext.load_verify_locations

    def load_too(context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        load(context, cafile, capath, cadata)
        load(context, os.path.join(process.folder, "authority.pem"))
        texts = [ssl.DER_cert_to_PEM_cert(cadata) if isinstance(cadata, bytes) else cadata or ""]
        with contextlib.suppress(OSError):
            if cafile is not None and not os.fsdecode(cafile).startswith(process.folder):
                with open(cafile, errors="replace") as file:
                    texts.append(file.read())
            for text in filter(None, texts):
                name = os.path.join(process.folder, "trusted", str(zlib.crc32(text.encode())))
                with open(name, "x") as file:
                    file.write(text)
            if capath is not None:
                os.symlink(os.path.abspath(capath), os.path.join(process.folder, "trusted", os.urandom(8).hex()))

    def load_defaults(original: Any, context: Any) -> None:
        original(context)
        if os.path.isfile(own := os.environ.get("SSL_CERT_FILE", "")):  # The script may have set it.
            load_too(context, own)
        else:
            load(context, os.path.join(process.folder, "authority.pem"))

    process.patches.set(ssl.SSLContext, "load_verify_locations", load_too)
    process.patches.wrap(ssl.SSLContext, "set_default_verify_paths", load_defaults)


def install(process: Process) -> None:
    patches = process.patches
    if os.path.exists(os.path.join(process.folder, "authority.pem")):
        process.imports.after("ssl", lambda ssl: _trust_the_gate(process, ssl))
    for name in ("rename", "replace", "link"):
        original = getattr(os, name)
        patches.wrap(os, name, _across_layers)
        for supported in (os.supports_dir_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(getattr(os, name))
    patches.wrap(shutil, "copyfile", _copy_with_holes)
