"""A TCP link on loopback that can be cut, or made to swallow all that is sent."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, endpoint, host="127.0.0.1"):
        self._target = "127.0.0.1", int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server((host, 0))
        self.endpoint = f"tcp://{host}:{self._listener.getsockname()[1]}"
        self._open = {}  # Each socket, and whether what it brings is passed on.
        self.overheard = None  # Set it to a bytearray.
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for end in list(self._open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def swallow(self, replies_only=False):
        """The connections that exist go dead without a word. New ones work."""
        for end in list(self._open):
            with contextlib.suppress(OSError):
                if not replies_only or end.getpeername() == self._target:
                    self._open[end] = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._open[source] = True
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.overheard is not None:
                    self.overheard += data
                if self._open[source]:
                    sink.sendall(data)
        if self._open.pop(source):
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
        source.close()
