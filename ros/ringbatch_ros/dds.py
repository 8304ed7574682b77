"""Chooses Fast DDS settings under which large messages arrive.

On one host, a message passes through 512 KB of its publisher's shared memory. A larger one overwrites its own start,
and a subscriber can't enlarge that memory. It can ask for UDP instead, where the buffer is its own.
"""

import importlib.metadata
from collections.abc import Mapping
from pathlib import Path

PROFILE_VARIABLES = "FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE"
# Linux doubles this, which is then room for one 1080p RGB image. With less, UDP is no better than shared memory.
LEAST_SOCKET_LIMIT = 4 << 20
ADVICE = "For large messages, run `sudo sysctl -w net.core.rmem_max=67108864` and start the bridge again."


def socket_limit() -> int:
    """Older kernels don't show it inside a container that has its own network."""
    path = Path("/proc/sys/net/core/rmem_max")
    return int(path.read_text()) if path.exists() else 0


def profile_variable() -> str:
    """The name changed with Fast DDS 3, which came after Jazzy's rclpy 7. Setting both would load the file twice."""
    return PROFILE_VARIABLES[int(importlib.metadata.version("rclpy").split(".")[0]) <= 7]


def choose(environment: Mapping[str, str], limit: int) -> tuple[Path | None, str]:
    """The profile to load, if any, and a line for the log."""
    if "fastrtps" not in (environment.get("RMW_IMPLEMENTATION") or "fastrtps"):
        return None, "the middleware is not Fast DDS, so it keeps its own settings."
    own = [name for name in (*PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS") if environment.get(name)]
    own += [path.name for path in Path().glob("DEFAULT_FAST*_PROFILES.xml")]
    if environment.get("ROS_LOCALHOST_ONLY") == "1":  # Another transport would open the node to the network.
        own.append("ROS_LOCALHOST_ONLY")
    if own:
        return None, f"Fast DDS keeps the settings that {own[0]} gives it."
    if limit < LEAST_SOCKET_LIMIT:
        return None, f"Fast DDS keeps its default buffers, which lose best-effort messages over 0.5 MB. {ADVICE}"
    return Path(__file__).with_name("large_socket.xml"), f"Fast DDS receives over UDP. net.core.rmem_max is {limit}."
