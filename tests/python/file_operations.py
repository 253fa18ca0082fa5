"""Random file operations, before and after a value is made up: python file_operations.py FOLDER real|dry

Each subfolder of FOLDER gets its own seeded sequence. It prints, as JSON, what each operation saw, and which files were
finished before the value and left alone afterwards.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy

TOP = ["a", "b.pt", "c d.csv", "new.tar", "other.npy"]
NAMES = [*TOP, "old/e", "old/f", "old/deep/g", "fresh/h"]
FOLDERS = ["old", "fresh", "old/deep"]
SHELL = ['echo "$3" > "$1"', 'echo "$3" >> "$1"', 'rm "$1"', 'mv "$1" "$2"', 'cp "$1" "$2"', 'truncate -s 3 "$1"']
SHELL += ['sed -i s/e/E/ "$1"', 'touch "$1"', 'chmod 600 "$1"', 'cat "$1"', "rm -r old", "mkdir -p fresh old/deep"]
held_open = []


def make_earlier_files(folder):
    for name in ("a", "b.pt", "c d.csv", "old/e", "old/deep/g"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the real {name}")
    (folder / "old/f").symlink_to("../a")


def contents(folder):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {
        str(path.relative_to(folder)): f"-> {os.readlink(path)}" if path.is_symlink() else path.read_bytes().hex()
        for path in paths
    }


def versions(folder):
    return {name: (status := (folder / name).lstat()).st_ctime_ns + status.st_ino for name in contents(folder)}


def write(name, mode, text, keeps_open=False):
    file = open(name, mode, buffering=0)  # noqa: SIM115
    file.write(text.encode())
    held_open.append(file) if keeps_open else file.close()


def map_into_memory(name, mode):
    array = numpy.memmap(name, "uint8", mode, shape=(4,))
    array[:] = 1
    array.flush()


def operate(draw):
    name, other, text = draw.choice(NAMES), draw.choice(NAMES), str(draw.random())

    def shell():
        done = subprocess.run(["sh", "-c", draw.choice(SHELL), "sh", name, other, text], capture_output=True)
        return done.returncode, done.stdout.hex()

    operations = [
        lambda: write(name, draw.choice(["wb", "ab", "r+b", "xb"]), text),
        lambda: write(name, "ab", text, keeps_open=True),
        lambda: os.truncate(name, 5),
        lambda: map_into_memory(name, draw.choice(["r+", "w+"])),
        lambda: numpy.arange(3).tofile(name),
        lambda: os.replace(name, other),
        lambda: os.link(draw.choice(TOP), draw.choice(TOP), follow_symlinks=False),
        lambda: os.symlink(os.path.relpath(other, os.path.dirname(name) or "."), name),
        lambda: os.remove(name),
        lambda: os.makedirs(draw.choice(FOLDERS)),
        lambda: shutil.rmtree(draw.choice(FOLDERS)),
        lambda: os.rename(*draw.sample(FOLDERS[:2], 2)),
        *[shell] * 5,
    ]
    try:
        return draw.choice(operations)()
    except (OSError, ValueError) as error:
        return type(error).__name__


def main(root, is_dry):
    folders = sorted(root.iterdir())
    draws = {folder: random.Random(folder.name) for folder in folders}
    seen = {folder.name: [] for folder in folders}

    def operate_everywhere(count):
        for folder in folders:
            os.chdir(folder)
            seen[folder.name] += [(operate(draws[folder]), contents(folder)) for _ in range(count)]

    operate_everywhere(10)
    unfinished = {os.fstat(file.fileno()).st_ino for file in held_open}
    before = {folder: versions(folder) for folder in folders}
    time.sleep(0.02)  # For the file system's clock to tick.
    if is_dry:
        import torch

        torch.randn(2000, device="cuda").sum().item()
    operate_everywhere(4)
    finished = {
        folder.name: [
            name
            for name, version in versions(folder).items()
            if before[folder].get(name) == version and (folder / name).lstat().st_ino not in unfinished
        ]
        for folder in folders
    }
    print(json.dumps({"seen": seen, "finished": finished}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "dry")
