"""The public daemon."""

from contextlib import closing

from ringbatch.daemon.handle import ConfigSource, ServiceHandle
from ringbatch.daemon.registry import Registry


class Server(ServiceHandle):
    """The daemon, on a thread. `config` is a TOML file or a dict of the same shape. Peers can connect on return.

    With `replace`, a server of the same name in this process is closed first, as when a notebook's cell runs again.
    So is one that the program has no reference to, since nothing else could close it.
    """

    def __init__(self, config: ConfigSource, *, replace: bool = False) -> None:
        super().__init__(config, lambda loop, refusals: closing(Registry(loop, refusals)), replace)
