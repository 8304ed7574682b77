"""A ROS 2 node that sends topics to the streams of a ringbatch daemon. See docs/ros.md."""
