"""A subscription whose type and QoS follow the topic's publishers, and which tells of messages that it never got."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from ringbatch.files.ros.messages import kind_of_type

try:
    from rclpy.event_handler import SubscriptionEventCallbacks, UnsupportedEventTypeError
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks, UnsupportedEventTypeError

# Publishers whose last sequence number is remembered. A driver that restarts is a new one each time.
MAX_PUBLISHERS = 1024


class Terms(NamedTuple):
    kind: type
    reliable: bool
    latched: bool


class LossCounter:
    """The middleware's event misses what its own queue overwrote, and sequence numbers miss what precedes the first.

    They overlap, so the larger count is what was certainly lost.
    """

    def __init__(self, tell: Callable[[int], None]) -> None:
        self._tell = tell
        self._in_events = self._in_gaps = self._told = 0
        self._last: dict[bytes, int] = {}

    def event(self, count: int) -> None:
        self._in_events += count
        self._tell_more()

    def number(self, publisher: bytes, number: int) -> None:
        self._in_gaps += max(0, number - self._last.pop(publisher, number) - 1)
        self._last[publisher] = number
        if len(self._last) > MAX_PUBLISHERS:
            del self._last[next(iter(self._last))]
        self._tell_more()

    def _tell_more(self) -> None:
        if (more := max(self._in_events, self._in_gaps) - self._told) > 0:
            self._told += more
            self._tell(more)


class Listener:
    """`depths` has the names of the message types that it takes, and how many of each may wait."""

    def __init__(
        self,
        node: Node,
        topic: str,
        depths: Mapping[str, int],
        take: Callable[[Any], None],
        lose: Callable[[int], None] = lambda count: None,
        *,
        reliable: bool | None = None,
        takes_latched: bool = False,
    ) -> None:
        self.terms: Terms | None = None
        self.publishers = 0
        self.mismatch = ""
        self.position = 0  # Of the message that is being taken. It jumps where others may have been lost.
        self._node, self._topic, self._depths, self._take = node, topic, depths, take
        self._reliable, self._takes_latched = reliable, takes_latched
        self._counter = LossCounter(lose)
        self._subscription: Any = None
        self._number, self._is_numbered = 0, False

    def follow(self) -> None:
        """Subscribes, or subscribes anew, if the publishers have changed. Only they can tell a topic's type."""
        found = self._node.get_publishers_info_by_topic(self._topic)
        names = sorted({publisher.topic_type for publisher in found})
        self.publishers, self.mismatch = len(found), ""
        if not (name := next((name for name in names if self._takes(name)), None)):
            if names:
                self.mismatch = f"it is {names[0]}, not one of {', '.join(self._depths)}."
            return
        package, _, kind = name.split("/")
        try:
            message_type = getattr(importlib.import_module(f"{package}.msg"), kind)
        except (ImportError, AttributeError):
            self.mismatch = f"it is {name}, which the bridge can't import. Source the workspace that has {package}."
            return
        terms = self._terms_for(message_type, [one.qos_profile for one in found if one.topic_type == name])
        if terms != self.terms:
            self._subscribe(terms)

    def _takes(self, name: str) -> bool:
        kind = "CameraInfo" if name == "sensor_msgs/msg/CameraInfo" else kind_of_type(name)
        return kind in self._depths and not name.startswith("foxglove")

    def _terms_for(self, kind: type, offers: list[QoSProfile]) -> Terms:
        reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
        latched = all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers)
        if self._reliable and not reliable:
            self.mismatch = "a publisher is best effort, so it sends nothing to this reliable subscription."
        return Terms(kind, reliable if self._reliable is None else self._reliable, latched and self._takes_latched)

    def _subscribe(self, terms: Terms) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        qos = QoSProfile(
            depth=self._depths[terms.kind.__name__],
            reliability=ReliabilityPolicy.RELIABLE if terms.reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if terms.latched else DurabilityPolicy.VOLATILE,
        )
        # Humble's callbacks get no sequence numbers.
        take = self._take_numbered if hasattr(Subscription, "CallbackType") else self._take_next
        events = SubscriptionEventCallbacks(message_lost=self._hear_of_loss)
        try:
            made = self._node.create_subscription(terms.kind, self._topic, take, qos, event_callbacks=events)
        except UnsupportedEventTypeError:
            made = self._node.create_subscription(terms.kind, self._topic, take, qos)
        self._subscription, self.terms, self._is_numbered = made, terms, False
        self.position += 1

    def _hear_of_loss(self, event: Any) -> None:
        self._counter.event(event.total_count_change)
        self.position += not self._is_numbered  # Numbers tell exactly where the gap is, and an event only roughly.

    def _take_next(self, message: Any) -> None:
        self.position += 1
        self._take(message)

    def _take_numbered(self, message: Any, info: Mapping[str, Any]) -> None:
        number, publisher = info.get("publication_sequence_number"), info.get("publisher_gid")
        if number is not None:
            self.position += number != self._number + 1
            self._number, self._is_numbered = number, True
            if publisher:  # Without it, several publishers' numbers would look like losses.
                self._counter.number(bytes(publisher["data"]), number)
        self._take_next(message)
