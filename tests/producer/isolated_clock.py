"""A robot in another network namespace, behind a slow link. Run by test_clock.py, in a network of its own."""

import os
import subprocess
import sys

import numpy as np

import ringbatch as rb
from tests.support.helpers import PATIENCE
from tests.support.slow_link import SlowLink

BOOT = 'echo unplugged; read plugged; ip address add 192.0.2.2/24 dev far; ip link set far up; exec "$@"'


def test_stamps_from_another_network_are_on_the_daemons_clock(cleanup, launch, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin")
    for command in "link add near type veth peer name far", "address add 192.0.2.1/24 dev near", "link set near up":
        subprocess.run(["ip", *command.split()], check=True)
    server = cleanup.enter_context(
        rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", "listen": "*", "capacity": 500})
    )
    link = cleanup.enter_context(SlowLink(server.listen[0], "192.0.2.1"))
    sender = sys.executable, "-m", "tests.support.slow_link", link.endpoint
    robot = launch("unshare", "--net", "sh", "-c", BOOT, "sh", *sender, stdin=subprocess.PIPE)
    robot.stdout.readline()
    subprocess.run(["ip", "link", "set", "far", "netns", str(robot.pid)], check=True)
    print(file=robot.stdin, flush=True)
    batch = cleanup.enter_context(rb.Consumer("robot", "s", 500)).get(2 * PATIENCE)
    errors = np.abs(batch.stamps - batch.tensor.numpy()) / 1e9
    print(f"stamps are off by a median of {np.median(errors) * 1e3:.2f} ms, and at most {errors.max() * 1e3:.2f}")
    # The link is a program, which a busy machine delays. But no error can be over the uncertainty.
    (producer,) = rb.status("robot")["streams"]["s"]["producers"]
    assert np.median(errors) < producer["clock_uncertainty"] < 0.05 and (np.diff(batch.stamps) > 0).all()
