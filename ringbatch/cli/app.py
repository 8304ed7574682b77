"""The command and its sub-commands."""

import logging
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ringbatch.cli.bench import bench
from ringbatch.cli.cluster import cluster
from ringbatch.cli.demo import demo
from ringbatch.cli.doctor import doctor
from ringbatch.cli.init import init
from ringbatch.cli.keygen import keygen
from ringbatch.cli.publish import publish
from ringbatch.cli.record import record, replay
from ringbatch.cli.serve import reload, serve
from ringbatch.cli.snapshot import snapshot
from ringbatch.cli.status import status
from ringbatch.cli.terminal import plain, print_error, without_typed_secrets
from ringbatch.cli.top import top
from ringbatch.cli.view import view
from ringbatch.errors import Error
from ringbatch.version import __version__


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error repeats the arguments that it refuses, and one of them may be a URL with a password."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # Which package has the class of usage errors depends on Typer's version.
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = without_typed_secrets(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Sensor frames into a preallocated ring, contiguous batch views out to PyTorch models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS = (
    *(demo, init, serve, reload, cluster, publish),
    *(status, top, view, snapshot, record, replay),
    *(keygen, doctor, bench),
)
for command in COMMANDS:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print("ringbatch", __version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {plain(message)}\n"
    try:
        app(prog_name="ringbatch")
    except Error as error:
        print_error(error)
        raise SystemExit(1) from None
