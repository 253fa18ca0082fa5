"""Describes all that the installed dryfit offers to Python and on the command line.

Run it with a release's own Python: `python tests/released/surface.py > tests/released/VERSION/surface.json`.
test_released.py then holds every later dryfit to that file.
"""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import dryfit
from dryfit import _C

TESTS = Path(__file__).resolve().parents[1]
COMMANDS = ["estimate", "run", "fit", "profile", "operator", "measure", "replay", "report", "compare", "gpus"]
# Together they print every kind of result. They run in the folder tests/.
JSON_COMMANDS = [
    "estimate builtin:small-cnn --batch 64 --memory 520MiB",
    "estimate builtin:small-cnn --cases all,norm",
    "fit builtin:small-cnn --memory 1GiB",
    "fit builtin:small-cnn --batch 16384 --memory 1GiB",
    "fit builtin:small-cnn --batch 2 --gpu all",
    "measure builtin:small-cnn --cases all,input --repeats 2 --what-if --device cpu",
    "profile builtin:small-cnn --wait 0 --active 1 --repeat 1",
    "profile --list",
    "operator diagonal --size 8 16 --samples 3",
    "replay fixtures/trace.jsonl",
    "compare fixtures/recording-v1.json released/0.1.0/recording.json.gz",
    "gpus t4",
]
# What a release made of these files, it must make of them for ever.
FILE_COMMANDS = [
    "report fixtures/recording-v1.json",
    "report released/0.1.0/recording.json.gz",
    "gpus released/0.1.0/gpu.json",
]


def parameters(function):
    """For each overload, its parameters as in "model", "inputs=", "*", "**options"."""
    if inspect.isfunction(function):
        bare = [
            each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
            for each in inspect.signature(function).parameters.values()
        ]
        lists = [str(inspect.Signature(bare))[1:-1]]
    else:  # pybind11 puts them in the docstring.
        lists = re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__ or "", re.MULTILINE)
    overloads = []
    for text in lists:
        while (flat := re.sub(r"\[[^][]*\]|\([^()]*\)|<[^<>]*>|'[^']*'", "", text)) != text:
            text = flat
        words = [re.match(r"\s*([*/\w]*)", word)[1] + "=" * ("=" in word) for word in text.split(",") if word]
        overloads.append(" ".join(words))
    return overloads


def python_names():
    """Every public name, and each attribute of the classes that those lead to, with the callables' parameters."""
    names = {}
    waiting = [(name, getattr(dryfit, name)) for name in dryfit.__all__]
    waiting += [("__version__", dryfit.__version__), ("_C.Options", _C.Options)]  # Its attributes are the keywords.
    while waiting:
        name, value = waiting.pop()
        if name in names:
            continue
        names[name] = parameters(value) if inspect.isroutine(value) else []
        if inspect.ismodule(value):
            waiting += [(f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__]
        elif inspect.isclass(value):
            own = [base for base in value.__mro__ if base.__module__.startswith("dryfit")]
            members = {
                inner
                for base in own
                for inner in vars(base)
                if not inner.startswith("_") or re.fullmatch("__(init|call|r?add|r?sub|r?mul|r?matmul|neg)__", inner)
            }
            waiting += [(f"{name}.{inner}", getattr(value, inner)) for inner in members]
        elif inspect.isroutine(value) or isinstance(value, property):
            returned = "".join(re.findall(r" -> .*", getattr(value, "fget", value).__doc__ or ""))
            classes = set(re.findall(r"dryfit\._C\.(\w+)", returned)) - set(dryfit.__all__)
            waiting += [(f"_C.{inner}", getattr(_C, inner)) for inner in classes]
    return dict(sorted(names.items()))


def flags(help_text):
    """Each flag, with "=" if it takes a value."""
    rows = re.findall(r"^ +(?:-h, *)?(--[\w,-]+)( [^ ])?", help_text, re.MULTILINE)
    return sorted(flag + "=" * bool(value) for names, value in rows for flag in names.split(","))


def leaves(value, path=""):
    """Each number, text, switch and null in a JSON value, by its path."""
    if isinstance(value, dict):
        return {at: leaf for key, inner in value.items() for at, leaf in leaves(inner, f"{path}.{key}").items()}
    if isinstance(value, list) and value:
        return {at: leaf for key, inner in enumerate(value) for at, leaf in leaves(inner, f"{path}[{key}]").items()}
    return {path: value}


def keys(value):
    """The path of every key, with all the members of a list taken together."""
    paths = {re.sub(r"\[\d+\]", "", path) for path in leaves(value)}
    return sorted({path[: dot.start()] for path in paths for dot in re.finditer(r"(?<=.)\.|$", path)})


def main():
    def command(words):
        return subprocess.check_output([sys.executable, "-m", "dryfit", *words.split()], cwd=TESTS, text=True)

    surface = {
        "python": python_names(),
        "flags": {name: flags(command(f"{name} --help")) for name in COMMANDS},
        "keys": {words: keys(json.loads(command(f"{words} --json"))) for words in JSON_COMMANDS},
        "files": {words: json.loads(command(f"{words} --json")) for words in FILE_COMMANDS},
    }
    sections = (
        f'"{title}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items()) + "\n}"
        for title, rows in surface.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")


if __name__ == "__main__":
    main()
