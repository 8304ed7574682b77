"""ROS sensor messages as arrays. It needs only their attributes, so it takes those of rosbags and of rclpy alike."""

from ringbatch.files.ros.messages import from_ros

__all__ = ["from_ros"]
