"""A cluster's actors and placement groups. They outlive the coordinator, and the next one finds them by name."""

import contextlib
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy


class Seat(NamedTuple):
    """Where a daemon and its models run."""

    cluster: str
    number: int
    node: str
    on_gpu: bool

    @property
    def daemon(self) -> str:
        return f"{self.cluster}-{self.number}"

    def __str__(self) -> str:
        return f"ringbatch/{self.cluster}/{self.number}/{self.node}/{'gpu' if self.on_gpu else 'node'}"


class Actors:
    """The Ray actors of one seat. Each has a role, such as "daemon"."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._group = _groups(seat.cluster).get(seat) if seat.on_gpu else None
        if seat.on_gpu and not self._group:  # Shares of a bundle's one GPU are shares of the same GPU.
            self._group = ray.util.placement_group(
                [{"GPU": 1}], name=str(seat), lifetime="detached", bundle_label_selector=[{"ray.io/node-id": seat.node}]
            )

    def find_or_start(self, role: str, actor_class: Any, arguments: tuple[Any, ...], gpu_share: float) -> Any:
        seat, group = self._seat, self._group
        return actor_class.options(
            name=f"{seat}/{role}",
            namespace=_namespace(seat.cluster),
            lifetime="detached",
            get_if_exists=True,
            max_restarts=-1,
            num_cpus=0,
            num_gpus=gpu_share if group else 0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)
            if group
            else NodeAffinitySchedulingStrategy(seat.node, soft=False),
        ).remote(*arguments)

    def keep_only(self, roles: Collection[str]) -> set[str]:
        """Ends all others, and returns those of the roles that have an actor."""
        present = set(_roles(self._seat.cluster).get(self._seat, ()))
        for role in present.difference(roles):
            _kill(self._seat, role)
        return present.intersection(roles)


def seats(cluster: str) -> list[Seat]:
    """The seats that have anything left in Ray."""
    return sorted({*_roles(cluster), *_groups(cluster)})


def vacate(cluster: str, leaving: Collection[Seat]) -> None:
    """While a node dies, any call about its actors can fail. That must not spare the rest."""
    roles, groups = _roles(cluster), _groups(cluster)
    for seat in leaving:
        for role in roles.get(seat, ()):
            _kill(seat, role)
        if seat in groups:
            with contextlib.suppress(Exception):
                ray.util.remove_placement_group(groups[seat])


def _kill(seat: Seat, role: str) -> None:
    with contextlib.suppress(Exception):
        ray.kill(ray.get_actor(f"{seat}/{role}", _namespace(seat.cluster)))


def _namespace(cluster: str) -> str:
    return f"ringbatch/{cluster}"


def _parsed(cluster: str, name: str) -> tuple[Seat, str] | None:
    found = re.fullmatch(rf"ringbatch/{re.escape(cluster)}/(\d+)/(\w+)/(gpu|node)/?(.*)", name)
    return (Seat(cluster, int(found[1]), found[2], found[3] == "gpu"), found[4]) if found else None


def _roles(cluster: str) -> dict[Seat, list[str]]:
    roles: dict[Seat, list[str]] = {}
    listed: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for actor in listed:
        if found := _parsed(cluster, actor["name"]):
            roles.setdefault(found[0], []).append(found[1])
    return roles


def _groups(cluster: str) -> dict[Seat, PlacementGroup]:
    """From the table, since a look-up by name sees only this program's own namespace."""
    return {
        found[0]: PlacementGroup(ray.PlacementGroupID.from_hex(identity))
        for identity, row in ray.util.placement_group_table().items()
        if row["state"] != "REMOVED" and (found := _parsed(cluster, row["name"]))
    }
