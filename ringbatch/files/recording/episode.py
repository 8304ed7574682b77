"""`rb.record`: a recording of one block of a program."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from ringbatch.errors import Error, ResourceError
from ringbatch.files.recording.output import Output, log_once
from ringbatch.files.recording.recorder import Recorder
from ringbatch.files.recording.span import Span
from ringbatch.protocol import dialer

# The last span that each thread has closed, so that the next can follow on from it.
_last = threading.local()


class record:
    """Within `with`, records all frames that reach the daemon's streams. The file is complete when the block ends.

    If it was too slow for some frames, the end of the block raises `ResourceError`.
    """

    def __init__(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        streams: str | Sequence[str] | None = None,
        source: str | Sequence[str] | None = None,
        format: str = "ros2",
        overwrite: bool = False,
    ) -> None:
        self._name, self._request = name, (path, streams, source, format, overwrite)

    def __enter__(self) -> None:
        self._span = span = Span(vars(_last).get(self._name))
        self._output = Output(dialer.status(self._name), *self._request, log_once)
        self._missed = missed = Future[int]()
        with contextlib.ExitStack() as stack:
            recorder = stack.enter_context(contextlib.closing(Recorder(self._name, self._output, span, past_ends=True)))
            stack.enter_context(self._output)
            opened = stack.pop_all()

        def run() -> None:
            try:
                with opened:
                    count = recorder.run(lambda: False)
                missed.set_result(count)
            except BaseException as error:
                missed.set_exception(error)

        span.begin()
        threading.Thread(target=run, name="ringbatch recorder", daemon=True).start()

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            with contextlib.suppress(Error):  # Before it answers, the daemon takes the frames that were just pushed.
                dialer.status(self._name)
        finally:
            self._span.end = time.monotonic_ns()
        error = self._missed.exception()
        vars(_last)[self._name], self._span.closed = self._span, time.monotonic_ns()
        if error and not failure:
            raise error
        if not failure and (missed := self._missed.result()):
            raise ResourceError(f"the recorder was too slow for {missed} frames. {self._output} has the rest.")
