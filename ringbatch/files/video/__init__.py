"""Video files, V4L2 cameras and network streams, through PyAV."""
