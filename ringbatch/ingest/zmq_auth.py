"""Opens the ZeroMQ sockets of one context, and decides who may connect to them."""

import functools
import logging
from pathlib import Path

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ringbatch.errors import ResourceError
from ringbatch.ingest.access import Access
from ringbatch.ingest.loop import Loop, Task
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol import address

log = logging.getLogger("ringbatch")

# For each endpoint. Twice the producers of a stream, since a dead connection lingers beside its successor.
MAX_CONNECTIONS = 2048
# libzmq cuts off a sender whose part is longer, without telling either side. So this is far above a likely mistake.
MAX_PART_BYTES = 256 << 20
_HANDSHAKE_MS = 5000
_WATCHED = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class ZmqAuth:
    """The context's ZAP handler (ZeroMQ RFC 27). pyzmq's own can neither count connections nor report a refusal."""

    def __init__(self, loop: Loop, access: Access, refusals: Refusals) -> None:
        self.loop, self.refusals, self._access = loop, refusals, access
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []
        self._monitors: dict[str, zmq.Socket[bytes]] = {}
        self._connections: dict[str, int] = {}
        self._requests = self.context.socket(zmq.REP)
        self._requests.bind("inproc://zeromq.zap.01")
        self._watch(self._requests, self._answer)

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
        try:
            (socket.bind if binds else socket.connect)(endpoint)
        except zmq.ZMQError as error:
            verb = "bind" if binds else "connect to"
            raise ResourceError(f"can't {verb} {endpoint}: {zmq.strerror(error.errno or 0)}.") from error
        if binds:
            endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            if address.is_file(endpoint):
                self._access.restrict(Path(endpoint.removeprefix("ipc://")))
            elif not self._access.key and not address.is_local(endpoint):
                log.warning("%s is insecure: anyone who can reach it can send frames.", endpoint)
        return endpoint

    def close(self) -> None:
        """Its own sockets only. The context can end once the others are closed too."""
        for socket in self._sockets:
            self.loop.unwatch(int(socket.getsockopt(zmq.FD)))
            socket.close(0)

    def _protect(self, socket: zmq.Socket[bytes]) -> None:
        domain = str(len(self._monitors))
        socket.zap_domain = domain.encode()
        if key := self._access.key:
            socket.curve_secretkey, socket.curve_server = key.secret, True
        socket.monitor(f"inproc://monitor-{domain}", _WATCHED)
        monitor = self._monitors[domain] = self.context.socket(zmq.PAIR)
        monitor.rcvhwm = 0  # Were it full, libzmq's thread would stop.
        monitor.connect(f"inproc://monitor-{domain}")
        self._connections[domain] = 0
        self._watch(monitor, functools.partial(self._count, domain))

    def _watch(self, socket: zmq.Socket[bytes], read: Task) -> None:
        self._sockets.append(socket)
        self.loop.watch(int(socket.getsockopt(zmq.FD)), read)
        self.loop.soon(read)

    def _count(self, domain: str) -> None:
        while self._monitors[domain].poll(0):
            event = recv_monitor_message(self._monitors[domain])
            if event["event"] == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                cause = "It needs a key, and this daemon's public key" if self._access.key else "This daemon has no key"
                self.refusals.add(
                    ResourceError(f"a peer of {event['endpoint'].decode()} failed the handshake. {cause}.")
                )
            else:
                self._connections[domain] += 1 if event["event"] == zmq.EVENT_ACCEPTED else -1

    def _answer(self) -> None:
        while self._requests.poll(0):
            version, number, domain, host, _, _, *credentials = self._requests.recv_multipart()
            self._count(domain.decode())
            who, status = f"a peer at {host.decode(errors='replace') or 'this host'}", b"200"
            if self._access.key and (key := z85.encode(credentials[0])) not in self._access.allowed:
                status = b"400"
                self.refusals.add(ResourceError(f"{who} has the key {key.decode()}, which is not among those allowed."))
            elif self._connections[domain.decode()] > MAX_CONNECTIONS:
                status = b"300"  # For now: the peer tries again.
                self.refusals.add(ResourceError(f"{who} is over the limit of {MAX_CONNECTIONS} for an endpoint."))
            self._requests.send_multipart([version, number, status, b"", b"", b""])
