"""`ringbatch cluster`."""

import io
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

import typer

import ringbatch as rb
from ringbatch.cli.serve import run_until_stopped
from ringbatch.daemon.config import Config
from ringbatch.errors import import_extra, quoted


def cluster(
    config: Annotated[Path, typer.Argument(help="The same TOML file as for serve.")],
    model: Annotated[
        str | None, typer.Option(help="MODULE:CLASS, a Ray actor class to run beside each daemon.")
    ] = None,
    models: Annotated[int, typer.Option(help="How many of it beside each daemon.")] = 1,
    per: Annotated[
        str, typer.Option(help="A daemon on each node, or each gpu. auto: gpu, if the rings can use one.")
    ] = "auto",
    address: Annotated[
        str | None, typer.Option(help="Of Ray.", show_default="the one that is running, or a new one")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Bind beyond loopback without a key.")] = False,
) -> None:
    """Run a daemon on each node or GPU of a Ray cluster, until Ctrl-C or SIGTERM. It adopts any that were left."""
    settings = Config.load(config, {"insecure": True} if insecure else {})
    ray = import_extra("ray", "ray")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Ray relays what models print, and never flushes.
    sys.path.insert(0, str(Path.cwd()))
    try:
        actor_class = model and pkgutil.resolve_name(model)
    except (ImportError, AttributeError, ValueError) as error:
        raise rb.ConfigError(f"can't load the model {quoted(model)}: {error}. Write MODULE:CLASS.") from error
    try:
        ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise rb.ResourceError(f"can't reach Ray: {error}") from error
    run_until_stopped(lambda: rb.Cluster(settings, actor_class, models=models, per=per))
