"""The node's parameters, checked."""

from dataclasses import dataclass, field
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.validate_topic_name import validate_topic_name

import ringbatch as rb

# Each waiting message is held whole, so the depth bounds the bridge's memory.
MAX_DEPTH = 100_000
_RELIABILITY = {"reliable": True, "best_effort": False, "best_available": None}


@dataclass(frozen=True)
class RouteSettings:
    given: str = field(compare=False)  # The topic as the user named it. ROS remaps it at each use.
    topic: str
    stream: str
    fields: str | None
    reliable: bool | None  # None follows the publishers.
    depth: int | None  # None goes by the message's type.
    daemon: str
    key: str | None
    server_key: str | None


def read(node: Node) -> list[RouteSettings]:
    daemon = _value(node, "daemon", str, "a daemon's name or endpoint", "robot")
    key, server_key = (_value(node, name, str, "a file's path") or None for name in ("key", "server_key"))
    reliable = _value(node, "reliable", bool, "true or false")
    entries = _value(node, "topics", list, 'a list, such as ["/front/image_raw:cam"]')
    if not entries:
        raise rb.ConfigError(
            'there are no topics. Set the parameter to a list, such as ["/front/image_raw:cam"], with no space after '
            "the colon. In a file, it must be under the node's name."
        )
    routes = []
    for entry in entries:
        given, stream, fields = (part.strip() for part in [*str(entry).split(":", 2), "", ""][:3])
        if not (given and stream):
            raise rb.ConfigError(f"each of topics is TOPIC:STREAM, such as /front/image_raw:cam, not {entry!r}.")
        try:
            validate_topic_name(given)
        except InvalidTopicNameException as error:
            raise rb.ConfigError(f"in topics, {given!r} is not a topic's name: {error.args[0]}") from None
        topic = node.resolve_topic_name(given)
        qos = _qos(node, topic, reliable)
        routes.append(RouteSettings(given, topic, stream, fields or None, *qos, daemon, key, server_key))
    # Only a warning, since a file's `/**` section has other nodes' parameters too. rclpy has no public list of these.
    if unknown := sorted(name for name in node._parameter_overrides if not node.has_parameter(name)):
        node.get_logger().warning(f"these parameters are not the bridge's, and have no effect: {unknown}")
    return list(dict.fromkeys(routes))


def _qos(node: Node, topic: str, reliable: bool | None) -> tuple[bool | None, int | None]:
    """These have ROS's usual names. rclpy's own support would freeze the first reliability that was chosen."""
    prefix = f"qos_overrides.{topic}.subscription"
    choices, depths = f"one of {', '.join(_RELIABILITY)}", f"a whole number from 1 to {MAX_DEPTH}"
    if (reliability := _value(node, f"{prefix}.reliability", str, choices)) is not None:
        if reliability.lower() not in _RELIABILITY:
            raise rb.ConfigError(f"the parameter {prefix}.reliability must be {choices}, not {reliability!r}.")
        reliable = _RELIABILITY[reliability.lower()]
    depth = _value(node, f"{prefix}.depth", int, depths)
    if depth is not None and not 1 <= depth <= MAX_DEPTH:
        raise rb.ConfigError(f"the parameter {prefix}.depth must be {depths}, not {depth}.")
    return reliable, depth


def _value(node: Node, name: str, kind: type, expected: str, default: Any = None) -> Any:
    if not node.has_parameter(name):
        # Read-only, so that `ros2 param set` refuses a change that would have no effect.
        node.declare_parameter(name, default, ParameterDescriptor(read_only=True, dynamic_typing=True))
    value = node.get_parameter(name).value
    if value is not None and type(value) is not kind:
        raise rb.ConfigError(f"the parameter {name} must be {expected}, not {value!r}.")
    return value
