"""Runs programs that look for peers, such as Ray and DDS, where they can reach only each other and outlive nothing."""

import os
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

UNSHARE = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    "--net",
    "--ipc",
    "--pid",
    "--kill-child",
    "--mount-proc",
]
_PREPARE = 'PATH=$PATH:/usr/sbin ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$@"'
ENVIRONMENT = {
    "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TMPDIR": "/dev/shm",  # Its own, or Ray would try to join the cluster of another test.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: the nodes' address is loopback.
    "PYTHONPATH": str(ROOT),
}


def need(available, what):
    """CI has everything, so there a skip would hide a fault."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {what}")


def isolated(*command):
    """Its output, from namespaces of its own."""
    wrapper = [*UNSHARE, "sh", "-c", _PREPARE, "sh"]
    need(subprocess.run([*wrapper, "true"], capture_output=True).returncode == 0, "namespaces, and iproute2")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | ENVIRONMENT
    result = subprocess.run([*wrapper, *map(str, command)], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
    return result.stdout


def pass_in_isolation(test_file, basetemp):
    options = "-q", "-n0", "--tb=short", "--show-capture=log", "--basetemp", basetemp
    output = isolated(sys.executable, "-m", "pytest", *options, test_file)
    assert " passed" in output
