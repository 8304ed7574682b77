"""`ringbatch cluster` as users run it: nodes on a network, RTSP cameras, and a model beside each daemon."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import av
import ray

import ringbatch as rb
from tests.cluster.network import HEAD, RAY_ADDRESS, Node, start_head
from tests.cluster.rtsp import Cameras
from tests.support.cameras import PASSWORD
from tests.support.helpers import COMMAND
from tests.support.video import picture

SLOW = 120


def eventually(condition):
    """Slower than `wait_until`, since each look costs several processes some work."""
    limit = time.monotonic() + SLOW
    while not (result := condition()):
        assert time.monotonic() < limit, f"the condition never came true: {rb.status('robot')}"
        time.sleep(0.1)
    return result


def pictures(count, size):
    return (av.VideoFrame.from_ndarray(picture(number, size)) for number in range(count))


class FleetRig:
    def __init__(self, cleanup, nodes, rate=5):
        self._cleanup = cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))  # Short, for Ray's sockets.
        self.config, self.log = self.folder / "robot.toml", self.folder / "coordinator.log"
        start_head(cleanup, self.folder)
        self.nodes = {}
        for _ in range(nodes):
            self.add_node()
        self.rtsp = Cameras(cleanup, self.folder, HEAD)
        self.rtsp.play("light", pictures(rate, (48, 80)), rate)
        ray.init(RAY_ADDRESS, log_to_driver=False)
        cleanup.callback(ray.shutdown)
        eventually(lambda: len(ray.nodes()) == nodes + 1)

    def add_node(self, variable="CAMERA_PASSWORD"):
        """Only the nodes know the cameras' password."""
        node = Node(self._cleanup, len(self.nodes), **{variable: PASSWORD})
        self.nodes[node.host] = node
        return node

    def write_config(self, cameras, more=""):
        """`cameras` maps names to clips."""
        self.cameras = cameras
        lines = [f'listen = "{HEAD}:5555"', "insecure = true", 'device = "cpu"', "[streams.cam]"]
        lines += ['spec = "uint8[3,48,80]"', 'convert = { resize = "stretch" }', "capacity = 1024"]
        lines += [f'[cameras.{name}]\nurl = "{self.rtsp.url(clip, name)}"' for name, clip in cameras.items()]
        self.config.write_text("\n".join([*lines, more]))

    def launch(self, config, **environment):
        command = [*COMMAND, "cluster", config, "--address", RAY_ADDRESS, "--model", "tests.cluster.actors:Tally"]
        with self.log.open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def start_coordinator(self):
        def starts():
            return self.log.read_text().count("ringbatch robot ready") if self.log.exists() else 0

        before, self.coordinator = starts(), self.launch(self.config)
        while starts() == before:
            assert self.coordinator.poll() is None, self.log.read_text()
            time.sleep(0.1)

    def daemons(self, state="up"):
        return {row["name"]: row for row in rb.status("robot")["daemons"] if row["state"] == state}

    def node_of(self, daemon):
        return self.nodes[self.daemons()[daemon]["host"]]

    def model(self, daemon):
        prefix = f"ringbatch/{daemon.replace('-', '/')}/"
        named = ray.util.list_named_actors(all_namespaces=True)
        found = [row for row in named if row["name"].startswith(prefix) and "/model-" in row["name"]]
        return ray.get_actor(**found[0]) if found else None

    def await_frames(self, placed):
        """Until each of these cameras has given new frames to the model beside its daemon."""
        models = {daemon: eventually(lambda daemon=daemon: self.model(daemon)) for daemon in set(placed.values())}

        def counts():
            told = {daemon: ray.get(model.tell.remote(), timeout=SLOW) for daemon, model in models.items()}
            return {camera: told[daemon][camera] for camera, daemon in placed.items()}

        before = counts()
        eventually(lambda: all(count > before[camera] for camera, count in counts().items()))

    def settled(self):
        """Each camera's daemon, once all are live and their frames reach the models."""

        def all_live():
            cameras = rb.status("robot")["cameras"]
            live = {name: row["daemon"] for name, row in cameras.items() if row["state"] == "live"}
            return live.keys() == self.cameras.keys() and live

        self.await_frames(placed := eventually(all_live))
        return placed
