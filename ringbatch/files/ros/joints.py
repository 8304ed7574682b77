"""JointState, whose messages may list their joints in any order."""

from typing import Any

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.files.columns import JOINT_PARTS, Table


def joint_state(message: Any) -> Table:
    """Each joint's position is also a column with its name. A driver leaves out what it doesn't measure."""
    parts = {part: row for part in JOINT_PARTS if (row := np.asarray(getattr(message, part), float)[None]).size}
    if not parts:
        raise FrameError("it has no position, velocity or effort.")
    named = zip(message.name, parts["position"].T if "position" in parts else (), strict=False)
    return Table(parts | {name: value for name, value in named if name not in parts}, is_joints=True)


class JointOrder:
    """Keeps the joints of one topic in the order of its first message. Others are taken only with `fields`."""

    def __init__(self, first: Any, fields: str | None) -> None:
        self._names, self._is_chosen = list(first.name), bool(fields)

    def apply(self, message: Any) -> None:
        if (names := list(message.name)) == self._names:
            return
        if sorted(names) != sorted(self._names):
            if self._is_chosen:
                return
            raise FrameError(
                f"its joints are {quoted(names)}, not {quoted(self._names)} as at first. Name yours with fields."
            )
        for part in JOINT_PARTS:
            if len(values := getattr(message, part)) == len(names):
                setattr(message, part, [float(values[names.index(name)]) for name in self._names])
        message.name = self._names
