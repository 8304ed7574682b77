"""The node."""

from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType  # type: ignore[attr-defined]
from rclpy.node import Node

from ringbatch_ros import parameters
from ringbatch_ros.route import Route

# All in seconds.
DISCOVERY_PERIOD = 0.2
REPORT_PERIOD = 1.0
CLOSING_PATIENCE = 0.5


class Bridge(Node):
    def __init__(self, **options: Any) -> None:
        super().__init__("ringbatch_bridge", **options)
        self.routes = [Route(self, settings) for settings in parameters.read(self)]
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        steady = Clock(clock_type=ClockType.STEADY_TIME)  # With use_sim_time, the node's own clock may stand still.
        self.create_timer(DISCOVERY_PERIOD, self._follow_publishers, clock=steady)
        self.create_timer(REPORT_PERIOD, self._report, clock=steady)

    def destroy_node(self) -> None:
        for route in self.routes:
            route.sender.finish()
        for route in self.routes:
            route.sender.close(CLOSING_PATIENCE)
            route.losses.log(period=0)
        super().destroy_node()

    def _follow_publishers(self) -> None:
        for route in self.routes:
            route.follow_publishers()

    def _report(self) -> None:
        report = DiagnosticArray(status=[route.report() for route in self.routes])
        report.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(report)
