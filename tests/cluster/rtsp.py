"""IP cameras for several nodes: a real RTSP server that says who reads what, and clips that loop on it."""

import contextlib
import itertools
import json
import subprocess
import threading
import time
import urllib.request
from fractions import Fraction
from urllib.parse import parse_qs

import av

from tests.support.cameras import PASSWORD
from tests.support.helpers import wait_until

_PORT, _API = 8554, "127.0.0.1:9997"  # The network is the test's own, so they are free.


class Cameras:
    def __init__(self, cleanup, folder, host):
        self._cleanup, self._folder, self._address = cleanup, folder, f"{host}:{_PORT}"
        users = [
            {"user": "any", "permissions": [{"action": "publish"}, {"action": "api"}]},
            {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ]
        config = {"rtspAddress": self._address, "rtspTransports": ["tcp"], "api": True, "apiAddress": _API}
        config |= {"authInternalUsers": users, "paths": {"all_others": {}}, "readTimeout": "60s"}
        (path := folder / "mediamtx.yml").write_text(
            json.dumps(config | dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False))
        )
        server = cleanup.enter_context(subprocess.Popen(["mediamtx", path], stdout=subprocess.DEVNULL, cwd=folder))
        cleanup.callback(server.kill)
        wait_until(lambda: self._sessions() is not None)

    def play(self, clip, pictures, rate, codec="libx264", **options):
        """`pictures` are encoded once, with a key frame each second, and then sent again and again."""
        with av.open(str(path := self._folder / f"{clip}.mkv"), "w") as file:
            stream = file.add_stream(codec, rate, options={"g": str(rate), "bf": "0", **options})
            for picture in pictures:
                if not stream.codec_context.is_open:
                    stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = (
                        picture.width,
                        picture.height,
                        "yuv420p",
                    )
                file.mux(stream.encode(picture))
            file.mux(stream.encode())
        stopping = threading.Event()
        (thread := threading.Thread(target=self._loop, args=(path, rate, stopping), daemon=True)).start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(stopping.set)
        wait_until(lambda: any(row["path"] == clip and row["state"] == "publish" for row in self._sessions()))
        return path

    def url(self, clip, camera):
        return f"rtsp://viewer:${{CAMERA_PASSWORD}}@{self._address}/{clip}?camera={camera}"

    def readers(self):
        """For each camera, the host and identity of each connection that reads it."""
        readers = {}
        for row in self._sessions():
            if row["state"] == "read":
                (camera,) = parse_qs(row["query"])["camera"]
                readers.setdefault(camera, set()).add((row["remoteAddr"].partition(":")[0], row["id"]))
        return readers

    def _sessions(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            contextlib.suppress(OSError),
            direct.open(f"http://{_API}/v3/rtspsessions/list?itemsPerPage=9999") as reply,
        ):
            return json.load(reply)["items"]

    def _loop(self, path, rate, stopping):
        url = f"rtsp://{self._address}/{path.stem}"
        with av.open(str(path)) as file, av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as output:
            stream = output.add_stream_from_template(file.streams.video[0])
            packets = [(bytes(packet), packet.is_keyframe) for packet in file.demux() if packet.size]
            began = time.monotonic()
            for number, (data, key) in enumerate(itertools.cycle(packets)):
                if stopping.wait(began + number / rate - time.monotonic()):
                    return
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, rate), key
                packet.pts = packet.dts = number
                output.mux(packet)
