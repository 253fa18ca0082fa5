"""Random file operations: python file_operations.py FOLDER [wait]

Each subfolder of FOLDER gets its own seeded sequence. It prints, as JSON, what each operation saw. With `wait` it then
waits to be killed.
"""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import sqlite3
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
    with contextlib.closing(sqlite3.connect(folder / "rows.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1), (2), (3)")


def contents(folder):
    """Without the databases, whose logs hold random numbers. `count_rows` sees those."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if ".db" not in name)
    return {
        str(path.relative_to(folder)): f"-> {os.readlink(path)}" if path.is_symlink() else path.read_bytes().hex()
        for path in paths
    }


def snapshot(root):
    """All that can be known of a tree, to the byte, but for when it was last read."""
    paths = [root, *(Path(parent, name) for parent, folders, files in os.walk(root) for name in (*folders, *files))]

    def state(path):
        status = path.lstat()
        held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return held, status.st_mode, status.st_ino, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns

    return {path: state(path) for path in paths}


def add_rows(name):
    held_open.append(database := sqlite3.connect(name))  # A worker never closes it.
    database.executescript("pragma journal_mode=wal; create table if not exists t(x); insert into t values (4), (5)")


def count_rows(name):
    worker = multiprocessing.get_context("fork").Process(target=add_rows, args=(name,))
    worker.start()
    worker.join()
    with contextlib.closing(sqlite3.connect(f"file:{name}?mode=ro", uri=True)) as database:  # It leaves the log.
        return database.execute("select count(*) from t").fetchone()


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
        lambda: shutil.copy(name, other),
        lambda: count_rows(draw.choice(["rows.db", "new.db"])),
        *[shell] * 5,
    ]
    try:
        return draw.choice(operations)()
    except (OSError, ValueError, sqlite3.Error) as error:
        return type(error).__name__


def main(root, waits):
    seen = {}
    for folder in sorted(root.iterdir()):
        os.chdir(folder)
        draw = random.Random(folder.name)
        seen[folder.name] = [(operate(draw), contents(folder)) for _ in range(14)]
    print(json.dumps(seen), flush=True)
    time.sleep(600 if waits else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "wait" in sys.argv)
