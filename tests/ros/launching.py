"""Builds the package with colcon, and reads its launch file.

`ros2 launch` comes only with a ROS distribution, so this stands in for it. It refuses any tag that it doesn't know.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.support.helpers import ROOT


def build(workspace):
    """The environment of a shell that has sourced the workspace, with this Python as the active one."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = 'colcon build --paths "$0" >&2 && . install/setup.sh && env -0'
    result = subprocess.run(["bash", "-c", script, ROOT / "ros"], cwd=workspace, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return dict(line.split("=", 1) for line in result.stdout.decode().split("\0") if line)


def prefix_of(package, environment):
    prefixes = map(Path, environment["AMENT_PREFIX_PATH"].split(":"))
    return next(one for one in prefixes if (one / "share/ament_index/resource_index/packages" / package).exists())


def command_of(package, file, environment, **arguments):
    """What `ros2 launch PACKAGE FILE NAME:=VALUE` starts, for a file of one node."""

    def share(name):
        return prefix_of(name, environment) / "share" / name

    def resolved(text):
        substitutions = {"find-pkg-share": share, "var": values.__getitem__}
        return re.sub(r"\$\((\S+) ([^)]+)\)", lambda match: str(substitutions[match[1]](match[2])), text)

    values = {}
    *declared, node = ElementTree.parse(share(package) / "launch" / file).getroot()
    for one in declared:
        assert one.tag == "arg" and set(one.attrib) <= {"name", "default", "description"}
        values[one.get("name")] = arguments.pop(one.get("name"), None) or resolved(one.get("default"))
    assert not arguments and node.tag == "node" and set(node.attrib) <= {"pkg", "exec", "name", "output"}
    program = prefix_of(node.get("pkg"), environment) / "lib" / node.get("pkg") / node.get("exec")
    command = [program, "--ros-args", "-r", f"__node:={node.get('name')}"]
    for parameter in node:
        assert parameter.tag == "param" and list(parameter.attrib) == ["from"]
        command += ["--params-file", resolved(parameter.get("from"))]
    return command
