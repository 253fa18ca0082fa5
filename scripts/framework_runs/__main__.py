"""Installs each framework beside dryfit's packages, runs its line, and prints the verdict and the time."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from framework_runs.examples import EXAMPLES, FILES, Example

FOLDER = Path(os.environ.get("DRYFIT_FRAMEWORKS", Path(sys.prefix) / "frameworks"))
WORK = FOLDER / "work"


def install(name: str, example: Example) -> Path:
    environment = FOLDER / name
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
        (packages / "dryfit-packages.pth").write_text(
            f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        )
        pip = [environment / "bin/python", "-m", "pip", "install", "--quiet", "-r", Path(sys.prefix) / ".torch"]
        subprocess.run([*pip, *example.packages.split()], check=True)
        (environment / "installed").touch()
    return environment / "bin/python"


def timed(python: Path, *words: str) -> tuple[str, float]:
    start = time.monotonic()
    command = [python, "-P", "-m", "dryfit", "run", "--json", "--network", "none", *words]
    with open(FOLDER / f"{python.parents[1].name}.log", "w") as log:
        done = subprocess.run(
            command, cwd=WORK, stdout=subprocess.PIPE, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True
        )
    return done.stdout, time.monotonic() - start


def run(name: str) -> bool:
    example = EXAMPLES[name]
    python = install(name, example)
    imports = min(timed(python, "python", "-c", f"import {example.modules}")[1] for _ in range(2))
    text, seconds = timed(python, *shlex.split(example.line))
    report = json.loads(text)
    print(f"$ dryfit run {' '.join(example.line.split())}")
    print(
        f"{report['verdict']}: {report['memory']['needed_bytes'] >> 20:,} MiB. {report['covered']}", *report["warnings"]
    )
    print(f"{seconds:.0f} s, of which imports took {imports:.0f} s\n", flush=True)
    return bool(report["verdict"] == "fits")


def main(names: list[str]) -> None:
    if unknown := set(names) - set(EXAMPLES):
        sys.exit(f"There is no example {', '.join(unknown)}. Choose from {', '.join(EXAMPLES)}.")
    if not (WORK / "Llama-3-8B/original").exists():
        subprocess.run([sys.executable, "-m", "framework_runs.model", WORK / "Llama-3-8B"], check=True)
    for path, text in FILES.items():
        (WORK / path).parent.mkdir(exist_ok=True)
        (WORK / path).write_text(text)
    sys.exit(sum(not run(name) for name in names or EXAMPLES))


if __name__ == "__main__":
    main(sys.argv[1:])
