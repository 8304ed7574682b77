"""Child processes for the demo and the benchmark, which never outlive their parent."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from ringbatch.errors import Error, ResourceError, Timeout

# Children are forked from a server that has loaded torch once, but has started no thread and no CUDA context.
context = multiprocessing.get_context("forkserver")


class Children:
    """Each child's function gets its end of a pipe as its first argument."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = {**os.environ, **environment}
        context.set_forkserver_preload(["ringbatch.daemon.server", "ringbatch.embedded.ring"])
        self._children: dict[Connection, BaseProcess] = {}

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._children.values() if process.pid]

    def start(self, name: str, function: Callable[..., None], *arguments: Any) -> Connection:
        ours, theirs = context.Pipe()
        process = context.Process(target=_run, name=name, args=(self._environment, function, theirs, *arguments))
        process.start()
        theirs.close()
        self._children[ours] = process
        return ours

    def receive(self, pipe: Connection, timeout: float = 120.0) -> Any:
        """The next message from `pipe`. Raises as soon as any child fails."""
        by_sentinel = {process.sentinel: other for other, process in self._children.items()}
        ready = wait([pipe, *by_sentinel], timeout)
        if not ready:
            raise Timeout(f"the {self._children[pipe].name} process said nothing for {timeout} s.")
        speaker = pipe if pipe in ready else next(by_sentinel[ended] for ended in by_sentinel if ended in ready)
        with contextlib.suppress(EOFError, ConnectionError):
            while not isinstance(message := speaker.recv(), Error):
                if speaker is pipe:
                    return message
            raise message
        process = self._children[speaker]
        process.join()
        raise ResourceError(f"the {process.name} process ended with code {process.exitcode}.")

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._children.values()):
            process.kill()
        for pipe, process in self._children.items():
            process.join()
            pipe.close()


def become(command: list[str]) -> None:
    """Replaces a child with a program, which is silent on stdout, and ends when the child would have."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # The kernel sends SIGIO, which is fatal, when the pipe from the parent closes.
    parent = multiprocessing.parent_process()
    assert parent
    os.set_inheritable(parent.sentinel, True)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    os.execv(command[0], command)


def _run(environment: dict[str, str], function: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        function(pipe, *arguments)
    except Error as error:
        pipe.send(error)
        raise SystemExit(1) from None
    threading.Event().wait()  # A child never ends by itself, so its end always means a failure.


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
