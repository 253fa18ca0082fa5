"""What the virtual driver adds to a run, and what a call of an extension costs beside an ATen operation."""

import json
import subprocess
import sys
import time
from pathlib import Path

import dryfit._C

LOADING = """
import ctypes, sys, time
start = time.perf_counter()
for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
    ctypes.CDLL(f"{sys.argv[1]}/{name}", ctypes.RTLD_GLOBAL)
print(time.perf_counter() - start)
"""
# Each call makes its results and launches one kernel. process_time is not among the clocks that dryfit replaces.
CALLS = """
import json, time, torch, torchvision
image, boxes = torch.ones(1, 100, 50, 50, device="cuda"), torch.ones(3, 5, device="cuda")
def seconds(call, *arguments):
    start = time.process_time()
    for _ in range(2000):
        call(*arguments)
    return (time.process_time() - start) / 2000
pairs = [
    (seconds(torch.ops.torchvision.ps_roi_align, image, boxes, 1.0, 5, 5, 1),
     seconds(torch.ops.aten.adaptive_max_pool2d, image, (5, 5)))
    for _ in range(5)
]
print(json.dumps([min(each) for each in zip(*pairs)]))
"""


def main() -> None:
    folder = Path(dryfit._C.__file__).parents[1] / "driver"
    loading = min(float(subprocess.check_output([sys.executable, "-c", LOADING, folder])) for _ in range(5))
    start = time.perf_counter()
    words = [sys.executable, "-m", "dryfit", "run", "python", "-c", CALLS]
    output = subprocess.run(words, capture_output=True, check=True, text=True).stdout
    extension, aten = json.loads(output)
    print(f"Loading the driver takes {loading * 1e3:.1f} ms, in a run of {time.perf_counter() - start:.1f} s.")
    print(f"An extension's call takes {extension * 1e6:.1f} us, {extension / aten:.2f} times an ATen operation's.")


if __name__ == "__main__":
    main()
