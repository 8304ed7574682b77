"""Cameras on loopback: a real RTSP server with PyAV publishing to it, and MJPEG over HTTP."""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import pytest

from tests.support.helpers import free_port, wait_until
from tests.support.video import CODECS, SIZE, encoder_options, picture, still

PASSWORD = "made@up#1"
RATE = 25


class RtspServer:
    """Anyone may publish. The user "viewer" may read."""

    def __init__(self, folder):
        if not shutil.which("mediamtx"):
            pytest.skip("needs mediamtx")
        self.port, self._config, self._process = free_port(), folder / "mediamtx.yml", None
        rtp = free_port() // 2 * 2
        users = [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ]
        addresses = {"rtspAddress": self.port, "rtpAddress": rtp, "rtcpAddress": rtp + 1}
        config = {key: f"127.0.0.1:{port}" for key, port in addresses.items()}
        config |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)
        config |= {"rtspTransports": ["udp", "tcp"], "authInternalUsers": users, "paths": {"all_others": {}}}
        self._config.write_text(json.dumps(config))
        self.start()

    def start(self):
        self._process = subprocess.Popen(["mediamtx", self._config], stdout=subprocess.DEVNULL, cwd=self._config.parent)
        wait_until(self._is_listening)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    def url(self, path, password="${CAMERA_PASSWORD}"):
        return f"rtsp://viewer:{password}@127.0.0.1:{self.port}/{path}"

    def _is_listening(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))


class RtspCamera:
    """Publishes until it is closed. It starts again whenever its server does, or `size` changes."""

    def __init__(self, server, path, encoding="h264", b_frames=0):
        self._url, self._encoding, self._b_frames = f"rtsp://127.0.0.1:{server.port}/{path}", encoding, b_frames
        self.size, self._closed = SIZE, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._closed.set()
        self._thread.join()

    def _run(self):
        while not self._closed.wait(0.05):
            with contextlib.suppress(av.FFmpegError, OSError):
                self._publish(self.size)

    def _publish(self, size):
        with av.open(self._url, "w", format="rtsp", options={"rtsp_transport": "tcp", "timeout": "2000000"}) as output:
            options = {"huffman": "default", "force_duplicated_matrix": "1", "qmax": "2"}  # As RTP needs them.
            if self._encoding in CODECS:
                options = encoder_options(self._encoding, 10, self._b_frames)
            stream = output.add_stream(CODECS.get(self._encoding, "mjpeg"), RATE, options=options)
            (stream.codec_context.height, stream.codec_context.width), stream.thread_count = size, 1
            stream.codec_context.pix_fmt, began = (
                "yuv420p" if self._encoding in CODECS else "yuvj420p",
                time.monotonic(),
            )
            for number in itertools.count():
                if self._closed.wait(began + number / RATE - time.monotonic()) or size != self.size:
                    return
                frame = av.VideoFrame.from_ndarray(picture(number, size))
                frame.pts, frame.time_base = number, Fraction(1, RATE)
                output.mux(stream.encode(frame))


class LossyRelay:
    """Passes one RTSP session over TCP on, but for every 50th RTP packet, as a relay behind a bad link would."""

    def __init__(self, server):
        self._listener, self._port = socket.create_server(("127.0.0.1", 0)), server.port
        self.port, self.close = self._listener.getsockname()[1], self._listener.close
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                threading.Thread(target=self._requests, args=(client, server), daemon=True).start()
                with client, server, server.makefile("rb") as replies, contextlib.suppress(OSError):
                    self._replies(replies, client)

    def _requests(self, client, server):
        with contextlib.suppress(OSError):
            while data := client.recv(4096):
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _replies(self, replies, client):
        counter = itertools.count(1)
        while first := replies.read(1):
            if first != b"$":
                client.sendall(first + replies.readline())
                continue
            head = replies.read(3)
            packet = replies.read(int.from_bytes(head[1:], "big"))
            if head[:1] != b"\0" or next(counter) % 50:
                client.sendall(first + head + packet)


class MjpegServer(ThreadingHTTPServer):
    """/good is a camera, /torn cuts every third picture, and /rubbish is none. /silent hangs, and /short hangs up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MjpegHandler)
        self.closed, self.requests = threading.Event(), []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def url(self, path):
        return f"http://127.0.0.1:{self.server_port}/{path}"

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _MjpegHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        kind = self.path.partition("?")[0]
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        with contextlib.suppress(OSError):
            for number in itertools.count():
                if self.server.closed.wait(None if kind == "/silent" and number == 4 else 0.02):
                    return
                if kind == "/short" and number == 3:
                    return
                data = bytes(range(256)) * 9 if kind == "/rubbish" else still(picture(number), "jpeg")
                data = data[: len(data) // 2] if kind == "/torn" and number % 3 == 2 else data
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data)
                self.wfile.write(head + data + b"\r\n")

    def log_message(self, *_):
        pass
