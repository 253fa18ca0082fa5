"""Prints the versions and the settings that a check's figures depend on."""

import importlib.metadata
import os
import re
import sys

print("Python", sys.version)
for package in sorted(importlib.metadata.distributions(), key=lambda package: package.name or ""):
    if re.match(r"(torch|triton|numpy)$|nvidia", package.name or ""):
        print(package.name, package.version)
for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG"):
    print(f"{name}={os.environ.get(name, '')}")
