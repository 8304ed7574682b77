# Copy this file, and give the copy to the launch file as params:=FILE. docs/ros.md has every parameter.
/**:
  ros__parameters:
    daemon: robot
    topics:
      - /front/image_raw:cam
      - /points:lidar:x,y,z,intensity
      - /imu:imu
