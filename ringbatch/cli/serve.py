"""`ringbatch serve`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

import ringbatch as rb
from ringbatch.cli.options import Daemon
from ringbatch.cli.terminal import interrupt_on_signals, plain
from ringbatch.daemon import systemd
from ringbatch.daemon.config import DEFAULT_NAME, Config
from ringbatch.daemon.handle import ServiceHandle
from ringbatch.daemon.process import dedicate
from ringbatch.errors import quoted
from ringbatch.frames.spec import Spec
from ringbatch.ingest.inputs import FORMAT_NAMES
from ringbatch.protocol import dialer
from ringbatch.runtime import compiled
from ringbatch.transform.conversion import converting, stored_spec


def serve(
    config: Annotated[Path | None, typer.Argument(help="A TOML file. Flags override it.")] = None,
    name: Annotated[
        str | None, typer.Option(help="What producers and consumers call it.", show_default="robot")
    ] = None,
    stream: Annotated[
        list[str] | None, typer.Option(help="NAME:SPEC, as in 'cam:uint8[3,256,224]'. Repeatable.")
    ] = None,
    capacity: Annotated[int | None, typer.Option(help="Frames that can wait to be read.", show_default="128")] = None,
    hold: Annotated[int | None, typer.Option(help="Further frames held as views.", show_default="capacity")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda, cuda:N or pinned.", show_default="auto")] = None,
    overflow: Annotated[str | None, typer.Option(help="overwrite or block.", show_default="overwrite")] = None,
    consumers: Annotated[int | None, typer.Option(help="How many consumers block waits for.", show_default="1")] = None,
    listen: Annotated[list[str] | None, typer.Option(help="A ZeroMQ endpoint for rb.Producer. Repeatable.")] = None,
    pull: Annotated[list[str] | None, typer.Option(help="A ZeroMQ endpoint for PUSH senders. Repeatable.")] = None,
    subscribe: Annotated[list[str] | None, typer.Option(help="A PUB socket to connect to. Repeatable.")] = None,
    topic: Annotated[list[str] | None, typer.Option(help="What to subscribe to, if not all. Repeatable.")] = None,
    format: Annotated[str, typer.Option(help=f"Of subscribed messages: {', '.join(FORMAT_NAMES)}.")] = "ringbatch",
    consumer_timeout: Annotated[
        float | None, typer.Option(help="Seconds that block waits for a frozen consumer.", show_default="for ever")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="The daemon's .key_secret file. Senders then need keys.")] = None,
    allow: Annotated[
        list[Path] | None, typer.Option(help="A sender's .key file, or a folder of them. Repeatable.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Bind beyond loopback without a key.")] = False,
    unix_group: Annotated[
        str | None, typer.Option(help="A group whose members may use the daemon on this host.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(help="A port for Prometheus's /metrics, and /health.")] = None,
) -> None:
    """Run the daemon until Ctrl-C or SIGTERM."""
    if not config and not stream:
        raise rb.ConfigError("give a config file, or a stream such as --stream 'cam:uint8[3,256,224]'.")
    flags: dict[str, Any] = {
        "name": name,
        "streams": _streams(stream or []),
        "capacity": capacity,
        "hold": hold,
        "device": device,
        "overflow": overflow,
        "consumers": consumers,
        "consumer_timeout": consumer_timeout,
        "key": key and key.expanduser().absolute(),
        "allow": [path.expanduser().absolute() for path in allow] if allow else None,
        "insecure": insecure or None,
        "unix_group": unix_group,
        "metrics": metrics,
        "listen": listen or None,
        "pull": pull or None,
        "inputs": [{"connect": endpoint, "format": format, "topics": topic or []} for endpoint in subscribe or []],
    }
    settings = Config.load(config or {}, {flag: value for flag, value in flags.items() if value is not None})

    def start() -> rb.Server:
        server = rb.Server(settings)
        dedicate()
        return server

    run_until_stopped(start)


def reload(
    name: Daemon = DEFAULT_NAME,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for its new rings.")] = 120.0,
    pid: Annotated[int | None, typer.Option(help="The daemon's process, in the place of its name.")] = None,
) -> None:
    """Make a daemon read its config file again. What is unchanged loses no frame."""
    _report(dialer.reload(name if pid is None else dialer.name_of_process(pid), timeout))


def run_until_stopped(start: Callable[[], ServiceHandle]) -> None:
    interrupt_on_signals()
    try:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # There is nothing to reload yet.
        with start() as server:
            signal.signal(
                signal.SIGHUP, lambda *_: threading.Thread(target=_reload, args=(server,), daemon=True).start()
            )
            _announce(rb.status(server.name))
            systemd.attend(server.name, server.wait)
    except KeyboardInterrupt:
        print("stopped", flush=True)


def _reload(server: ServiceHandle) -> None:
    with contextlib.suppress(rb.Error):  # The daemon has logged it.
        _report(server.reload())


def _report(changes: dict[str, list[str]]) -> None:
    lines = [f"{how} {plain(what)}" for how, listed in changes.items() for what in listed]
    print(*lines, "reloaded" if lines else "reloaded, and nothing was opened or closed", sep="\n", flush=True)


def _streams(flags: list[str]) -> dict[str, str]:
    streams: dict[str, str] = {}
    for flag in flags:
        name, colon, spec = (part.strip() for part in flag.partition(":"))
        if not colon or spec.startswith("//"):
            raise rb.ConfigError(f"--stream takes NAME:SPEC, as in 'cam:uint8[3,256,224]', not {quoted(flag)}.")
        if name in streams:
            raise rb.ConfigError(f"stream {quoted(name)} is named twice.")
        streams[name] = spec
    return streams


def _announce(status: dict[str, Any]) -> None:
    for name, stream in status["streams"].items():
        notes = stream["bookkeeping_bytes"]
        print(
            f"stream {name}: {stream['spec']}, capacity {stream['capacity']} + hold {stream['hold']}, "
            f"{decimal(stream['memory_bytes'])} on {stream['device']}, {stream['overflow']}"
            + f", and up to {decimal(notes)} of bookkeeping on the host"
            * (notes >= 1_000_000)
        )
        spec = Spec.parse(stream["spec"])
        if each := stored_spec(converting(spec, stream["convert"])).max_bytes - spec.max_bytes:
            print(
                f"  {decimal(each * (stream['capacity'] + stream['hold']))} of that is for originals, at "
                f"{decimal(each)} a frame. If your images are smaller, lower convert.max_bytes."
            )
        if history := stream["history"]:
            print(
                f"  history: {history['seconds']:g} s of its input, in up to {decimal(history['max_bytes'])} "
                "of host memory (history_bytes)."
            )
    for name, camera in status.get("cameras", {}).items():  # Their URLs come without passwords.
        print(f"camera {plain(name)}: {plain(camera['url'])} to {', '.join(camera['streams'])}")
    for kind in ("listen", "pull", "inputs"):
        for endpoint in status[kind]:
            print(kind, plain(endpoint))
    if status["metrics"]:
        print("metrics", plain(status["metrics"]))
    if compiled.MISSING:
        print(f"warning: ringbatch's C modules were not built, so {compiled.COST}. {compiled.REMEDY}", file=sys.stderr)
    print(f"ringbatch {status['name']} ready", flush=True)
