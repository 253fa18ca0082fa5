"""What each form of the sandbox adds to a dry run, beside `--files direct`, which has none."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 5
COMMANDS = {"starting and ending": ["true"], "with import torch": ["python", "-c", "import torch"]}
FORMS = {"direct": ("direct", ""), "overlay": ("safe", "overlay"), "redirect": ("safe", "redirect")}


def seconds(command: list[str], files: str, form: str, folder: str) -> float:
    environment = os.environ | {"DRYFIT_SANDBOX": form, "XDG_CACHE_HOME": folder}
    words = [sys.executable, "-m", "dryfit", "run", "--files", files, *command]
    start = time.perf_counter()
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True)
    return time.perf_counter() - start if done.returncode == 0 else float("nan")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for title, command in COMMANDS.items():
            rounds = [{name: seconds(command, *form, folder) for name, form in FORMS.items()} for _ in range(ROUNDS)]
            print(f"{title}, least and median of {ROUNDS}")
            peer = min(times["direct"] for times in rounds)
            for name in FORMS:
                times = [times[name] for times in rounds]
                least, median = min(times), statistics.median(times)
                print(f"  {name:9}{least:6.2f} s {median:6.2f} s  adds {least - peer:+.2f} s, {least / peer:.2f}x")


if __name__ == "__main__":
    main()
