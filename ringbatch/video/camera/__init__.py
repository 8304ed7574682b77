"""Reads and stamps the packets of a camera, a device or a video file. It decodes nothing."""
