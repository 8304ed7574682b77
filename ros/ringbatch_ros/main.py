"""The bridge as a program."""

import os
import signal

import rclpy
from rclpy.exceptions import ParameterException
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

import ringbatch as rb
from ringbatch_ros import dds
from ringbatch_ros.bridge import Bridge


def main() -> None:
    profile, choice = dds.choose(os.environ, dds.socket_limit())
    if profile:
        os.environ[dds.profile_variable()] = str(profile)
    # A discovery server tells an ordinary client only of topics that it has subscribed to, and that needs their types.
    os.environ["ROS_SUPER_CLIENT"] = "TRUE"
    # A signal is only noted. rclpy's own handlers would raise, or shut ROS down, in the middle of a call.
    stops: list[int] = []
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, _: stops.append(number))
    try:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        bridge = Bridge()
    except (rb.Error, ParameterException, RuntimeError) as error:  # The last is for a file that ROS can't read.
        raise SystemExit(f"error: {error}") from None
    log = bridge.get_logger()
    (log.warning if dds.ADVICE in choice else log.info)(choice)
    executor = SingleThreadedExecutor()
    executor.add_node(bridge)
    try:
        while not stops:
            executor.spin_once()  # The bridge's timers end each wait.
    finally:
        bridge.destroy_node()
        rclpy.shutdown()
