"""Times the commands that need no torch, against Python's `import torch`.

.venv/bin/python benchmarks/start_speed.py
"""

import subprocess
import sys
import time
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
RECORDING = FIXTURES / "recording-v1.json"
SIDES: dict[str, list[str | Path]] = {
    "import torch": ["-c", "import torch"],
    "dryfit gpus": ["-m", "dryfit", "gpus"],
    "dryfit estimate --help": ["-m", "dryfit", "estimate", "--help"],
    "dryfit report": ["-m", "dryfit", "report", RECORDING],
    "dryfit compare": ["-m", "dryfit", "compare", RECORDING, RECORDING],
    "dryfit replay": ["-m", "dryfit", "replay", FIXTURES / "trace.jsonl"],
}


def main() -> None:
    best = dict.fromkeys(SIDES, float("inf"))
    for _ in range(5):
        for name, words in SIDES.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-P", *words], check=True, capture_output=True)
            best[name] = min(best[name], time.perf_counter() - start)
    for name, seconds in best.items():
        print(f"{name:24} {seconds:6.3f} s  {seconds / best['import torch']:6.3f}x")


if __name__ == "__main__":
    main()
