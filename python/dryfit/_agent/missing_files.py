"""Which --fake would supply the file that a script has failed for."""

import os
import re
import shlex
import traceback

_BY_SUFFIX = {
    "weights": r"\.(safetensors|pt|pth|ckpt|pth\.tar)$|model[^/]*\.bin$",
    "tokens": r"\.(bin|npy|idx)$",
    "images": r"\.(jpe?g|png)$",
    "text": r"\.(txt|jsonl?|csv)$",
}
# Where the name does not tell, the code that asked for it may.
_BY_READER = {"images": r"torchvision|timm|PIL|image", "tokens": r"megatron|memmap", "text": r"datasets|text"}
_NO_DATA = re.compile(r"config|token|vocab|merges|info|meta", re.IGNORECASE)
_SAYS_MISSING = re.compile(
    r"not exist|not found|no such|n[o']t find|unable to find|missing|doesn't exist", re.IGNORECASE
)
_PATH = re.compile(r"""['"`]([^'"`\s]+)['"`]|([\w.~-]*/[\w./=-]+)""")


def _missing_path(error: BaseException) -> str | None:
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | bytes | os.PathLike):
        return os.fsdecode(error.filename)
    text = "" if isinstance(error, ImportError) or ".so" in str(error) else str(error)[:2000]
    if not isinstance(error, FileNotFoundError) and not _SAYS_MISSING.search(text):
        return None
    paths = (quoted or bare.rstrip(".") for quoted, bare in _PATH.findall(re.sub(r"\w+://\S+", "", text)))
    return next((path for path in paths if re.search(r"/|\.\w+$", path) and not os.path.exists(path)), None)


def advise(error: BaseException | None) -> str | None:
    while error is not None and not (path := _missing_path(error)):
        error = error.__cause__ or error.__context__
    if error is None or path is None:
        return None
    name, readers = (
        os.path.basename(path),
        " ".join(each.filename for each in traceback.extract_tb(error.__traceback__)),
    )
    kinds = [kind for kind, pattern in _BY_SUFFIX.items() if re.search(pattern, name, re.IGNORECASE)]
    if "subprocess.py" in readers or (kinds == ["text"] and _NO_DATA.search(name)) or ("." in name and not kinds):
        return None
    kinds += [kind for kind, pattern in _BY_READER.items() if re.search(pattern, f"{readers} {path}")]
    kind = next(iter(kinds), "KIND")
    others = {
        "text": ", or =chat or =instructions",
        "KIND": ", where KIND is images, text, chat, instructions, tokens or weights",
    }
    option = shlex.quote(f"{path.removesuffix('.idx')}={kind}")
    return f"The script found no {path}. To make it up, give dryfit --fake {option}{others.get(kind, '')}."
