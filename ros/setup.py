"""What `colcon build` installs."""

from setuptools import setup

NAME = "ringbatch_ros"

setup(
    name=NAME,
    version="0.2.0",
    packages=[NAME],
    package_data={NAME: ["*.xml"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/config", ["config/bridge.yaml", "config/shared_memory.xml"]),
        (f"share/{NAME}/launch", ["launch/bridge.launch.xml"]),
        # An entry point would run in colcon's own Python, which seldom has ringbatch. This runs in the active one.
        (f"lib/{NAME}", ["scripts/bridge"]),
    ],
    zip_safe=False,
)
