"""Cameras on loopback that do what real ones are reported to, which a real server would put right."""

import contextlib
import itertools
import random
import re
import socket
import struct
import threading
import time

import av

SDP = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 {}/90000\r\na=control:video\r\n"


class Listener:
    """Gives each connection to `answer`, on a thread."""

    def __init__(self, answer, tls=None):
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, args=(answer, tls), daemon=True).start()

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self, answer, tls):
        def serve(peer):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError), tls.wrap_socket(peer, server_side=True) if tls else peer as peer:
                answer(peer)

        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(self._socket.accept()[0],), daemon=True).start()


def requests_of(peer):
    with peer.makefile("rb") as lines:
        while request := b"".join(iter(lambda: lines.readline().strip(b"\r\n") + b"\n", b"\n")).decode():
            yield request


def rtsp(packets, codec="H264", rate=25, challenge=lambda request: ""):
    """Sends the packets again and again. `challenge` gives the headers of a 401, if a request is to get one."""

    def answer(peer):
        for request in requests_of(peer):
            verb, body = request.split()[0], SDP.format(codec) * request.startswith("DESCRIBE")
            head = "200 OK\r\nSession: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            if body and (refusal := challenge(request)):
                head, body = f"401 Unauthorized\r\n{refusal}\r\n", ""
            number = re.search(r"CSeq: (\d+)", request)[1]
            peer.sendall(f"RTSP/1.0 {head}CSeq: {number}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            if verb == "PLAY":
                _play(peer, packets, rate)

    return answer


def _play(peer, packets, rate):
    began, seqs = time.monotonic() + random.random() / rate, itertools.count(1)
    for number, packet in enumerate(itertools.cycle(packets)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        heads = (struct.pack(">BBHII", 128, 96, seq % 65536, 1 + number * 90000 // rate, 7) for seq in seqs)
        pieces = [next(heads) + piece.rstrip(b"\0") for piece in packet.split(b"\0\0\1")[1:]]
        peer.sendall(b"".join(b"$\0" + struct.pack(">H", len(piece)) + piece for piece in pieces))


def serve_rtsp(pipe, path):
    with av.open(str(path)) as container:
        packets = [bytes(packet) for packet in container.demux(video=0) if packet.size]
    pipe.send(f"rtsp://127.0.0.1:{Listener(rtsp(packets)).port}/main")
    threading.Event().wait()
