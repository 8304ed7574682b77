"""The bridge as a program."""

import contextlib
import os

import rclpy
from rclpy.exceptions import ParameterException
from rclpy.executors import ExternalShutdownException

import ringbatch as rb
from ringbatch_ros import dds
from ringbatch_ros.bridge import Bridge


def main() -> None:
    profile, choice = dds.choose(os.environ, dds.socket_limit())
    if profile:
        os.environ[dds.profile_variable()] = str(profile)
    # A discovery server tells an ordinary client only of topics that it has subscribed to, and that needs their types.
    os.environ["ROS_SUPER_CLIENT"] = "TRUE"
    try:
        rclpy.init()
        bridge = Bridge()
    except (rb.Error, ParameterException, RuntimeError) as error:  # The last is for a file that ROS can't read.
        raise SystemExit(f"error: {error}") from None
    log = bridge.get_logger()
    (log.warning if dds.ADVICE in choice else log.info)(choice)
    try:
        rclpy.spin(bridge)
    except (KeyboardInterrupt, ExternalShutdownException):
        pass
    except Exception:
        if rclpy.ok():  # Else a signal shut ROS down in the middle of a call.
            raise
    finally:
        with contextlib.suppress(KeyboardInterrupt):  # In a terminal, `ros2 launch` passes on a second Ctrl-C.
            bridge.destroy_node()
