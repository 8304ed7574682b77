"""Shows a running daemon. It only glances at each stream, so it has no place there and holds nothing up."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import ringbatch as rb
from ringbatch.cli.viewing import looks
from ringbatch.cli.viewing.drawing import MOST_VIEWS, Drawing, is_wall_time
from ringbatch.cli.viewing.viewer import Viewer
from ringbatch.consumer.consumer import Glancer
from ringbatch.errors import quoted
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import converting, recipe_of

log = logging.getLogger("ringbatch")

# Seconds between two pictures of a source, and between two readings of the counters.
_TICK, _COUNT_EVERY = 1 / 15, 0.5
# In one glance. A plot then has every frame of a sensor of up to 15 kHz.
_MOST_SMALL_FRAMES, _MOST_BYTES = 1024, 256 << 20


class _Stream:
    def __init__(self, daemon: str, name: str, about: Mapping[str, Any]) -> None:
        self._name, self.spec_text, self.has_shown = name, about["spec"], False
        spec = converting(Spec.parse(about["spec"]), about["convert"])
        is_small = all(looks.kind_of(one, recipe_of(spec, at)) == "plot" for at, one in enumerate(spec.fields))
        rows = _MOST_SMALL_FRAMES if is_small else max(1, min(MOST_VIEWS, _MOST_BYTES // spec.max_bytes))
        self._glancer = Glancer(daemon, name, rows, copy=True, device="cpu", latest=not is_small)

    def draw(self, drawing: Drawing) -> None:
        try:
            batch = self._glancer.get(0)
        except rb.Timeout:
            return
        self.has_shown = True
        arrivals, sources = batch.arrivals + (time.time_ns() - time.monotonic_ns()), np.array(batch.sources, object)
        for source in dict.fromkeys(batch.sources):
            rows = np.flatnonzero(sources == source).tolist()
            times = batch.stamps if is_wall_time(int(batch.stamps[rows[-1]]), int(arrivals[rows[-1]])) else arrivals
            fields = [[batch[name][row] for row in rows] for name in self._glancer.spec.names]
            drawing.draw(self._name, source, self._glancer.spec, fields, times[rows].tolist(), batch.info[rows[-1]])

    def close(self) -> None:
        self._glancer.close()


class Live:
    """It goes on through reloads and restarts of the daemon."""

    def __init__(self, daemon: str, wanted: Sequence[str], viewer: Viewer, drawing: Drawing) -> None:
        self._daemon, self._wanted, self._viewer, self._drawing = daemon, wanted, viewer, drawing
        self._streams: dict[str, _Stream] = {}
        self._status: Mapping[str, Any] = {"pid": None}
        self._complaints: dict[str, str] = {}

    def run(self, goes_on: Callable[[], bool]) -> None:
        counted = 0.0
        try:
            while goes_on() and self._viewer.is_open:
                began = time.monotonic()
                if self._viewer.has_caught_up():
                    if began - counted >= _COUNT_EVERY:
                        self._read_status()
                        counted = began
                    self._draw()
                time.sleep(max(0, began + _TICK - time.monotonic()))
        finally:
            self._keep({})

    def _draw(self) -> None:
        for name, stream in list(self._streams.items()):
            try:
                stream.draw(self._drawing)
            except rb.Error as error:
                if not stream.has_shown:  # A stream that a reload has replaced is simply opened again.
                    self._complain(name, f"can't show stream {quoted(name)}: {error}")
                self._streams.pop(name).close()
        self._drawing.lay_out()

    def _read_status(self) -> None:
        try:
            status = rb.status(self._daemon)
        except rb.Error as error:
            self._complain("", f"waiting for the daemon: {error}")
            return self._keep({})
        self._complaints.pop("", None)
        before, self._status = self._status, status
        streams = {name: about for name, about in status["streams"].items() if name in (self._wanted or [name])}
        self._keep(streams)
        for name, about in streams.items():
            with contextlib.suppress(rb.ResourceError):  # The daemon has just gone.
                self._streams[name] = self._streams.get(name) or _Stream(self._daemon, name, about)
            if before["pid"] == status["pid"] and (seconds := status["uptime"] - before["uptime"]) > 0:
                self._count(name, about, before["streams"].get(name, {"sources": []}), seconds)

    def _count(self, name: str, about: Mapping[str, Any], before: Mapping[str, Any], seconds: float) -> None:
        now, earlier = time.time_ns(), {row["source"]: row for row in before["sources"]}
        for row in sorted(about["sources"], key=lambda row: row["age"] or 0)[:MOST_VIEWS]:
            then = earlier.get(row["source"], row)
            # From one newest frame to the next, so that a steady camera has a steady rate.
            span = max(seconds + (then["age"] or 0) - (row["age"] or 0), seconds / 10)
            rate, delay = max(0, row["frames"] - then["frames"]) / span, row["delay"]
            delay = 1000 * delay if rate and delay is not None and is_wall_time(round(delay * 1e9), 0) else None
            self._drawing.count(name, row["source"], now, rate=rate, delay=delay, lost=row["gaps"])
        self._drawing.count(name, "(missed by consumers)", now, lost=about["missed"] or None)

    def _keep(self, streams: Mapping[str, Any]) -> None:
        for name, stream in list(self._streams.items()):
            if name not in streams or streams[name]["spec"] != stream.spec_text:
                self._streams.pop(name).close()

    def _complain(self, about: str, text: str) -> None:
        if self._complaints.get(about) != text:
            log.warning("%s", text)
        self._complaints[about] = text
