"""Frames and counters as Rerun's entities, and the layout of their views."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ringbatch.cli.viewing import looks
from ringbatch.errors import import_extra
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.recipe import Recipe

log = logging.getLogger("ringbatch")

MOST_VIEWS = 64
TIMELINE = "time"
_SECOND = 1_000_000_000
# A stamp that is further than this from its frame's arrival is on some other clock.
_SAME_CLOCK = 10 * _SECOND
# When all views are taken, a source that has been silent for this long gives way to a new one.
_SILENT = 2 * _SECOND
_COUNTERS = {"rate": "frames a second", "delay": "delay in ms", "lost": "frames lost"}

Entity = tuple[str, ...]


def is_wall_time(stamp: int, arrival: int) -> bool:
    return abs(stamp - arrival) < _SAME_CLOCK


class Drawing:
    """Times are nanoseconds of wall time."""

    def __init__(self, recording: Any) -> None:
        self._recording, self._rerun = recording, import_extra("rerun", "view")
        self._views: dict[Entity, tuple[str, int]] = {}  # The kind of each, and when it last had a frame.
        self._names: dict[Entity, list[str]] = {}
        self._is_laid_out = self._has_warned = False
        self.frames = 0

    def draw(
        self, stream: str, source: str, spec: Spec, fields: Sequence[Any], times: Sequence[int], info: Mapping[Any, Any]
    ) -> None:
        """Each field has some frames of one source: a tensor, or a list of them."""
        is_shown = False
        for index, (field, frames) in enumerate(zip(spec.fields, fields, strict=True)):
            recipe, entity = recipe_of(spec, index), ("frames", stream, source or "-", *filter(None, [field.name]))
            if not self._gets_view(entity, kind := looks.kind_of(field, recipe), times[-1]):
                continue
            is_shown = True
            if looks.is_cloud_by_column(field) and kind == "cloud":
                frames = [frames[-1].T]
            if kind == "plot":
                self._plot(entity, torch.stack(list(frames)), times, info.get("names"))
            else:
                self._recording.set_time(TIMELINE, timestamp=np.datetime64(times[-1], "ns"))
                self._recording.log(list(entity), self._archetype(kind, frames[-1], recipe))
        self.frames += len(times) * is_shown

    def count(self, stream: str, source: str, time: int, **counters: float | None) -> None:
        """Of a source that is shown, or of a whole stream if `source` is a label for that."""
        self._recording.set_time(TIMELINE, timestamp=np.datetime64(time, "ns"))
        for counter, value in counters.items():
            if value is not None:
                self._name_lines(entity := (counter, stream, source or "-"), [f"{stream} {source}"])
                self._recording.log(list(entity), self._rerun.Scalars(value))

    def lay_out(self) -> None:
        """Pictures and clouds are on the left, plots on the right, and counters below. Only a new view changes it."""
        if self._is_laid_out:
            return
        self._is_laid_out, parts = True, self._rerun.blueprint
        kinds = {"cloud": parts.Spatial3DView, "tensor": parts.TensorView}
        recent = self._rerun.TimeRange(
            self._rerun.TimeRangeBoundary.cursor_relative(seconds=-15), self._rerun.TimeRangeBoundary.cursor_relative()
        )

        def plot(**about: Any) -> Any:
            return parts.TimeSeriesView(**about, axis_x=parts.TimeAxis(view_range=recent))

        large, plots = list[Any](), list[Any]()
        for entity, (kind, _) in sorted(self._views.items()):
            about = {"origin": self._rerun.new_entity_path(list(entity)), "name": " ".join(entity[1:])}
            (plots if kind == "plot" else large).append(
                (plot if kind == "plot" else kinds.get(kind, parts.Spatial2DView))(**about)
            )
        grids = [(parts.Grid(*views), share) for views, share in ((large, 2), (plots, 1)) if views]
        rows = [parts.Horizontal(*(grid for grid, _ in grids), column_shares=[share for _, share in grids])] * bool(
            grids
        )
        rows.append(parts.Horizontal(*(plot(origin=origin, name=name) for origin, name in _COUNTERS.items())))
        whole = parts.Vertical(*rows, row_shares=[3, 1][-len(rows) :])
        panels = parts.BlueprintPanel(state="collapsed"), parts.SelectionPanel(state="collapsed")
        self._recording.send_blueprint(
            parts.Blueprint(whole, *panels, parts.TimePanel(state="collapsed", timeline=TIMELINE))
        )

    def _gets_view(self, entity: Entity, kind: str, time: int) -> bool:
        if entity not in self._views and len(self._views) >= MOST_VIEWS:
            oldest = min(self._views, key=lambda entity: self._views[entity][1])
            if time - self._views[oldest][1] < _SILENT:
                if not self._has_warned:
                    log.warning(
                        "only %d sources and fields are shown at once. To see others, name fewer streams.", MOST_VIEWS
                    )
                self._has_warned = True
                return False
            del self._views[oldest]
        self._is_laid_out &= self._views.get(entity, (None,))[0] == kind
        self._views[entity] = kind, time
        return True

    def _plot(self, entity: Entity, frames: torch.Tensor, times: Sequence[int], names: object) -> None:
        values = (frames.abs() if frames.is_complex() else frames).double().reshape(len(frames), -1).numpy()
        is_named = isinstance(names, list) and len(names) == values.shape[1]
        self._name_lines(entity, [str(name) for name in (names if is_named else range(values.shape[1]))])  # type: ignore[attr-defined]
        column = self._rerun.TimeColumn(TIMELINE, timestamp=np.array(times, "datetime64[ns]"))
        path = self._rerun.new_entity_path(list(entity))
        self._recording.send_columns(path, [column], self._rerun.Scalars.columns(scalars=values))

    def _name_lines(self, entity: Entity, names: list[str]) -> None:
        if self._names.get(entity) != names:
            if len(self._names) > 64 * MOST_VIEWS:  # Sources that have no name are new at each start.
                self._names.clear()
            self._names[entity] = names
            self._recording.log(list(entity), self._rerun.SeriesLines(names=names), static=True)

    def _archetype(self, kind: str, frame: torch.Tensor, recipe: Recipe | None) -> Any:
        if kind == "tensor":
            return self._rerun.Tensor((frame.abs() if frame.is_complex() else frame).float().numpy())
        if kind == "cloud":
            points = frame[:, :3].float().numpy()
            points = points[np.isfinite(points).all(1)]
            low, high = np.percentile(points[:: 1 + len(points) // 5000, 2], [1, 99]) if len(points) else (0, 0)
            return self._rerun.Points3D(points, colors=looks.height_colours(points[:, 2], low, high))
        pixels = looks.channels_last(frame)
        if kind == "picture":
            is_ready = frame.dtype is torch.uint8 and not recipe
            return self._rerun.Image(
                np.ascontiguousarray(pixels.numpy() if is_ready else looks.as_bytes(pixels, recipe))
            )
        # Depth cameras give whole millimetres, or metres as floats.
        in_millimetres = not frame.is_floating_point() or (recipe and recipe.scale == 0.001)
        depths = looks.before_recipe(pixels.float().numpy(), recipe)[..., 0]
        return self._rerun.DepthImage(np.ascontiguousarray(depths), meter=1000 if in_millimetres else 1)
