<?xml version="1.0"?>
<package format="3">
  <name>ringbatch_ros</name>
  <version>0.2.0</version>
  <description>Sends images, clouds, scans and IMU topics to the streams of a ringbatch daemon.</description>
  <!-- The format requires these two. The project has no public address, and states no licence. -->
  <maintainer email="ringbatch@example.invalid">ringbatch</maintainer>
  <license>NOASSERTION</license>

  <!-- ringbatch itself has no rosdep key. Install it with pip: see docs/ros.md. -->
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
