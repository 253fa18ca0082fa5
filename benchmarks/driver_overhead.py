"""What the virtual driver adds to a run, and what a call of an extension costs beside an ATen operation."""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import dryfit._C

LOADING = """
import ctypes, sys, time
start = time.perf_counter()
for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
    ctypes.CDLL(f"{sys.argv[1]}/{name}", ctypes.RTLD_GLOBAL)
print(time.perf_counter() - start)
"""
# Each call makes one result and launches one kernel. process_time is not among the clocks that dryfit replaces.
CALLS = """
import json, time, torch, extension
x = torch.ones(100, 100, device="cuda")
def seconds(call):
    start = time.process_time()
    for _ in range(3000):
        call(x)
    return (time.process_time() - start) / 3000
rounds = [list(map(seconds, (torch.ops.aten.relu, torch.ops.extension.activate, extension.activate))) for _ in range(5)]
print(json.dumps([min(each) for each in zip(*rounds)]))
"""


def main() -> None:
    folder = Path(dryfit._C.__file__).parents[1] / "driver"
    loading = min(float(subprocess.check_output([sys.executable, "-c", LOADING, folder])) for _ in range(5))
    print(f"Loading the driver takes {loading * 1e3:.1f} ms.")
    build = runpy.run_path(str(Path(__file__).parents[1] / "tests/oracle/mock_cuda.py"))["build_extension"]
    with tempfile.TemporaryDirectory() as built:
        words = [sys.executable, "-m", "dryfit", "run", "python", "-c", CALLS]
        done = subprocess.run(words, cwd=build(Path(built)), capture_output=True, check=True, text=True)
    aten, *others = json.loads(done.stdout)
    for binding, seconds in zip(("the dispatcher", "pybind11"), others, strict=True):
        print(f"A call through {binding} takes {seconds * 1e6:.1f} us, {seconds / aten:.2f} times an ATen operation.")


if __name__ == "__main__":
    main()
