"""Trackers call their makers and the cloud's metadata service by default. So they run only where no call can leave."""

import importlib.util
import socket

import pytest


def require_tracker(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    if socket.if_nameindex() != [(1, "lo")]:
        pytest.skip("a tracker needs a network namespace with only loopback, as scripts/test --libraries makes")
