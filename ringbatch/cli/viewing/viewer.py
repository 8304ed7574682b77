"""Rerun's viewer as a child process, and the connection to it or to a file."""

import contextlib
import ctypes
import importlib.resources
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.parse
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import ResourceError, import_extra

# The viewer drops its oldest frames past this. A page can't have much more than 2 GB in all.
MEMORY_BYTES = 1 << 30
# A page that is opened late must read this much of the past before it shows the present.
_BACKLOG_BYTES = 32 << 20
_PORT, _PAGE_PORT = 9876, 9090
_START_SECONDS = 60
_PR_SET_PDEATHSIG = 1


class Viewer:
    def __init__(self, recording: Any, process: "subprocess.Popen[bytes] | None", url: str | None) -> None:
        self.recording, self._process, self.url = recording, process, url

    @property
    def has_window(self) -> bool:
        return self._process is not None

    @property
    def is_open(self) -> bool:
        return not self._process or self._process.poll() is None

    def has_caught_up(self, seconds: float = 0.2) -> bool:
        """Callers send more only then, so a slow viewer gets fewer frames, and none pile up."""
        try:
            self.recording.flush(timeout_sec=seconds)
        except RuntimeError:
            return False
        return True

    def wait(self) -> None:
        if self._process:
            self._process.wait()


def has_screen() -> bool:
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


@contextlib.contextmanager
def opened(title: str, web: bool, save: Path | None, is_live: bool = True) -> Iterator[Viewer]:
    """With `save` alone, no viewer is started."""
    if not (web or save or has_screen()):
        raise ResourceError("there is no screen for the viewer. Use --web for a browser, or --save FILE.rrd.")
    os.environ.setdefault("RUST_LOG", "off")  # It would complain of each viewer that the user closes.
    rerun = import_extra("rerun", "view")
    with contextlib.ExitStack() as cleanup:
        process, url, sinks = None, None, [rerun.FileSink(save)] if save else []
        if web or not save:
            port, page_port = _free(_PORT), _free(_PAGE_PORT) if web else None
            process, relay = (
                cleanup.enter_context(_started(port, page_port, _BACKLOG_BYTES if is_live else MEMORY_BYTES)),
                f"rerun+http://127.0.0.1:{port}/relay",
            )
            url = (
                f"http://127.0.0.1:{page_port}/?url={urllib.parse.quote(relay, safe='')}&hide_welcome_screen"
                if web
                else None
            )
            sinks.append(rerun.GrpcSink(relay))
        recording = rerun.RecordingStream("ringbatch", recording_id=uuid.uuid4())
        try:
            recording.set_sinks(*sinks)
        except RuntimeError as error:
            raise ResourceError(f"can't write {save}: {error}") from None
        recording.send_recording_name(title)
        viewer = Viewer(recording, process, url)
        try:
            yield viewer
        finally:
            viewer.has_caught_up(1.0)
            cleanup.close()  # A frozen viewer would keep the connection from closing.
            recording.disconnect()


@contextlib.contextmanager
def _started(port: int, page_port: int | None, backlog: int) -> Iterator["subprocess.Popen[bytes]"]:
    program = str(importlib.resources.files(import_extra("rerun_cli", "view")) / "rerun")
    limits = "--memory-limit", f"{MEMORY_BYTES >> 19}MiB", "--server-memory-limit", f"{backlog >> 20}MiB"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), *limits, "--hide-welcome-screen"]
    command += ["--serve-web", "--web-viewer-port", str(page_port)] if page_port else []
    die_with_parent = ctypes.CDLL(None).prctl
    with tempfile.TemporaryDirectory(prefix="ringbatch-") as folder, open(f"{folder}/log", "a+b") as log:
        # Only a setting in a file stops the page's usage data too. The user's own file stays as it is.
        quiet: dict[str, Any] = {"env": os.environ | {"XDG_CONFIG_HOME": folder}, "stdout": log, "stderr": log}
        if subprocess.run([program, "analytics", "disable"], **quiet).returncode:
            raise _failure("can't turn off its usage data", log)
        log.truncate(0)
        process = subprocess.Popen(
            command,
            **quiet,
            start_new_session=True,
            preexec_fn=lambda: die_with_parent(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        try:
            limit = time.monotonic() + _START_SECONDS
            while not _listens(port) or (page_port and not _listens(page_port)):
                if process.poll() is not None or time.monotonic() > limit:
                    raise _failure("didn't start", log)
                time.sleep(0.05)
            yield process
            if process.poll():
                raise _failure("failed", log)
        finally:
            process.kill()
            process.wait()


def _failure(what: str, log: Any) -> ResourceError:
    log.seek(0)
    said = " ".join(log.read().decode(errors="replace").split())[-400:]
    return ResourceError(f"Rerun's viewer {what}. Try --web, or --save FILE.rrd. It said: {said}")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def _free(usual: int) -> int:
    """The usual port suits a tunnel that the user has set up. A second viewer gets any other."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", usual))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
