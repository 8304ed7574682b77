"""ROS 1 bags, ROS 2 bags and MCAP files, whether their recorder finished them or not. No ROS is needed."""
