"""Opens one ZeroMQ endpoint, and decides who may connect to it."""

import contextlib
import logging
import socket as sockets
from pathlib import Path

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ringbatch.errors import ResourceError
from ringbatch.ingest.access import Access
from ringbatch.ingest.descriptors import OUT_OF_DESCRIPTORS, is_one_of_the_last
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol import address

log = logging.getLogger("ringbatch")

# Twice the producers of a stream, since a dead connection lingers beside its successor.
MAX_CONNECTIONS = 2048
# libzmq cuts off a sender whose part is longer, without telling either side. So this is far above a likely mistake.
MAX_PART_BYTES = 256 << 20
REVOKED = "a peer that is still connected has a key that is no longer allowed."
_HANDSHAKE_MS = 5000
_WATCHED = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class ZmqAuth:
    """A context and its ZAP handler (ZeroMQ RFC 27). pyzmq's own can neither count connections nor report a refusal.

    Each endpoint has its own context, since only the end of a context frees an address at once.
    """

    def __init__(self, loop: Loop, access: Access, refusals: Refusals) -> None:
        self.loop, self.refusals, self.access = loop, refusals, access
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._watched: list[zmq.Socket[bytes]] = []
        self._connections = 0
        self._admitted: set[bytes] = set()  # The keys that have connected.
        self._revoked: frozenset[bytes] = frozenset()

    def change_access(self, access: Access) -> None:
        self.access, self._revoked = access, frozenset(self._admitted.difference(access.allowed))

    def is_revoked(self, part: zmq.Frame) -> bool:
        """From any thread. Whether its sender's key was removed after it had connected."""
        return bool(self._revoked) and str(part.get("User-Id")).encode() in self._revoked

    def socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.linger = 0
        return socket

    def open(self, socket: zmq.Socket[bytes], endpoint: str, frame_bytes: int, binds: bool = True) -> str:
        """Returns the endpoint, with the port that was picked if it asked for any."""
        socket.maxmsgsize = max(MAX_PART_BYTES, 2 * frame_bytes)
        socket.ipv6 = "[" in endpoint
        socket.handshake_ivl = _HANDSHAKE_MS
        # The kernel's heartbeats: libzmq's would cut off a socket that isn't read while its ring is full.
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 5
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 5
        if binds:
            self._protect(socket)
            address.check_vacant(endpoint)
        try:
            (socket.bind if binds else socket.connect)(endpoint)
        except zmq.ZMQError as error:
            verb = "bind" if binds else "connect to"
            raise ResourceError(f"can't {verb} {endpoint}: {zmq.strerror(error.errno or 0)}.") from error
        if binds:
            endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            if address.is_file(endpoint):
                self.access.restrict(Path(endpoint.removeprefix("ipc://")))
            elif not self.access.key and not address.is_local(endpoint):
                log.warning("%s is insecure: anyone who can reach it can send frames.", endpoint)
        return endpoint

    def watch(self, socket: zmq.Socket[bytes], read: Task) -> None:
        self._watched.append(socket)
        self.loop.watch(int(socket.getsockopt(zmq.FD)), read)
        self.loop.soon(read)

    def close(self, in_use_by_a_thread: bool = False) -> None:
        """A thread that uses a socket of the context gets `ContextTerminated`, and must then close that socket."""
        while self._watched:
            self.loop.unwatch(int(self._watched[-1].getsockopt(zmq.FD)))
            self._watched.pop().close(0)
        self._context.term() if in_use_by_a_thread else self._context.destroy(0)

    def _protect(self, socket: zmq.Socket[bytes]) -> None:
        self._requests = self.socket(zmq.REP)
        self._requests.bind("inproc://zeromq.zap.01")
        self.watch(self._requests, self._answer)
        socket.zap_domain = b"ringbatch"
        if key := self.access.key:
            socket.curve_secretkey, socket.curve_server = key.secret, True
        socket.monitor("inproc://monitor", _WATCHED)
        self._monitor = self.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # Were it full, libzmq's thread would stop.
        self._monitor.connect("inproc://monitor")
        self.watch(self._monitor, self._count)

    def _count(self) -> None:
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            if event["event"] == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                cause = "It needs a key, and this daemon's public key" if self.access.key else "This daemon has no key"
                self.refusals.add(
                    ResourceError(f"a peer of {event['endpoint'].decode()} failed the handshake. {cause}.")
                )
            elif event["event"] == zmq.EVENT_DISCONNECTED:
                self._connections -= 1
            else:
                self._connections += 1
                if is_one_of_the_last(event["value"]):
                    self._turn_away(event["value"])

    def _turn_away(self, fd: int) -> None:
        """With no descriptor left, libzmq would try to accept the next peer again and again, without a pause."""
        self.refusals.add(ResourceError(OUT_OF_DESCRIPTORS))
        with contextlib.suppress(OSError):
            connection = sockets.socket(fileno=fd)
            try:
                connection.shutdown(sockets.SHUT_RDWR)
            finally:
                connection.detach()

    def _answer(self) -> None:
        while self._requests.poll(0):
            version, number, _, host, _, _, *credentials = self._requests.recv_multipart()
            self._count()
            who, status = f"a peer at {host.decode(errors='replace') or 'this host'}", b"200"
            key = z85.encode(credentials[0]) if self.access.key else b""
            if key and key not in self.access.allowed:
                status = b"400"
                self.refusals.add(ResourceError(f"{who} has the key {key.decode()}, which is not among those allowed."))
            elif self._connections > MAX_CONNECTIONS:
                status = b"300"  # For now: the peer tries again.
                self.refusals.add(ResourceError(f"{who} is over the limit of {MAX_CONNECTIONS} for an endpoint."))
            elif key:
                self._admitted.add(key)
            self._requests.send_multipart([version, number, status, b"", key, b""])
