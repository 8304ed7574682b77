"""Ray nodes as separate machines: each has its own network, processes and files, and a cable to one switch.

Use it only inside tests/support/isolation.py, where the switch leads nowhere else.
"""

import os
import subprocess
import sys

import psutil
from ray.cluster_utils import Cluster

HEAD = "192.0.2.1"
RAY_ADDRESS = f"{HEAD}:6379"
_SMALL = {"object_store_memory": 80 << 20, "include_log_monitor": False}
# `ray start` would look for a route to a public address, even when it is given its own.
_JOIN = f"""
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(gcs_address="{RAY_ADDRESS}", node_ip_address=sys.argv[1], num_cpus=1, **{_SMALL}))
signal.pause()
"""
_BOOT = """
set -e
echo unplugged; read plugged
ip link set lo up; ip address add "$0/24" dev eth0; ip link set eth0 up
for folder in /dev/shm "$RAY_TMPDIR" "$RINGBATCH_DIR"; do mount -t tmpfs tmpfs "$folder"; done
exec "$@" > /dev/null
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def start_head(cleanup, folder):
    """In the caller's own network. Ray keeps its default patience with nodes."""
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], "not isolated"
    for name in ("RAY_TMPDIR", "RINGBATCH_DIR"):
        os.mkdir(path := f"{folder}/{name[:3].lower()}")
        os.environ[name] = path
    os.environ["PATH"] += ":/usr/sbin"
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (other tests would starve the actors)
    for command in ("link add switch type bridge", f"address add {HEAD}/24 dev switch", "link set switch up"):
        ip(command)
    head = {"node_ip_address": HEAD, "gcs_server_port": 6379, "num_cpus": 0, "include_dashboard": False, **_SMALL}
    cleanup.callback(Cluster(True, head_node_args=head).shutdown)


class Node:
    def __init__(self, cleanup, number, **environment):
        self.host, self._cable = f"192.0.2.{10 + number}", f"cable{number}"
        command = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c", _BOOT, self.host]
        command += [sys.executable, "-c", _JOIN, self.host]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = cleanup.enter_context(subprocess.Popen(command, env=os.environ | environment, **pipes))
        cleanup.callback(self._process.kill)
        self._process.stdout.readline()
        ip(f"link add {self._cable} type veth peer name eth0 netns {self._process.pid}")
        ip(f"link set {self._cable} master switch up")
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()

    def power_off(self):
        """Its peers hear nothing more, not even that their connections have closed."""
        ip(f"link set {self._cable} down")
        self._process.kill()

    def actor(self, class_name):
        """Its process."""
        children = psutil.Process(self._process.pid).children(recursive=True)
        return next(child for child in children if "".join(child.cmdline()).startswith(f"ray::{class_name}"))
