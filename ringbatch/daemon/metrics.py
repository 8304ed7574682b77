"""`--metrics`: Prometheus metrics and a health route. Both ask the daemon's own socket, so they stop when it does."""

import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import Any

from ringbatch.errors import Error, ResourceError, import_extra
from ringbatch.protocol import address
from ringbatch.protocol.dialer import status

MAX_REQUESTS = 16
_ANSWER_WITHIN = 2.0
# By what they describe: the key in `status`, the metric's name and its help. A name that ends in "_total" counts.
_METRICS = {
    "stream": [
        ("frames", "frames_total", "Frames that the ring has taken."),
        ("gaps", "gap_frames_total", "Frames that a sender numbered, but that never came."),
        ("duplicates", "duplicate_frames_total", "Frames that came again and were left out."),
        ("missed", "missed_frames_total", "Frames that consumers passed over, added up."),
        ("refused", "refusals_total", "Messages and peers that were refused."),
        ("replies", "replies_total", "Replies that were passed on to producers."),
        ("replies_dropped", "dropped_replies_total", "Replies that had no way back, or whose producer didn't read."),
        ("capacity", "capacity_frames", "Frames that can wait to be read."),
        ("unread", "unread_frames", "Frames that the slowest consumer has yet to read."),
        ("held", "held_frames", "Frames that consumers hold as views."),
        ("memory_bytes", "memory_bytes", "The size of the ring."),
        ("age", "age_seconds", "Since the newest frame came."),
    ],
    "source": [
        ("frames", "frames_total", "Frames that came."),
        ("gaps", "gap_frames_total", "Frames that were numbered, but never came."),
        ("duplicates", "duplicate_frames_total", "Frames that came again and were left out."),
        ("age", "age_seconds", "Since the newest frame came."),
        ("delay", "delay_seconds", "From the newest frame's stamp to its arrival."),
    ],
    "consumer": [
        ("received", "frames_total", "Frames handed over."),
        ("missed", "missed_frames_total", "Frames passed over."),
        ("timeouts", "timeouts_total", "How often the stream went on without it."),
        ("behind", "behind_frames", "Frames not yet read."),
        ("lag", "lag_seconds", "The age of the oldest unread frame."),
        ("idle", "idle_seconds", "Since its last batch, unless it is waiting for one."),
        ("blocking", "blocking", "1 if a full ring is waiting for it."),
    ],
}
_CAMERA_METRICS = [
    ("up", "up", "1 if the camera's state is live."),
    ("rate", "rate_frames_per_second", "Frames that it has given lately."),
    ("frames", "frames_total", "Frames that it has given."),
    ("lost", "lost_frames_total", "Frames that were damaged, skipped or refused."),
    ("reconnects", "reconnects_total", "How often it has failed, and been opened again."),
    ("bit_rate", "bits_per_second", "What it has sent lately."),
    ("key_interval", "key_interval_seconds", "Between its last two key frames."),
    ("cpu", "cpu_cores", "What reading, decoding and converting it has taken lately."),
]
_LABELS = {"stream": [], "source": ["source"], "consumer": ["id", "pid", "program"]}


class Metrics(ThreadingHTTPServer):
    block_on_close = False

    def __init__(self, name: str, endpoint: str) -> None:
        self.name = name
        self.prometheus = import_extra("prometheus_client", "metrics")
        self._requests = threading.BoundedSemaphore(MAX_REQUESTS)
        host, port = address.host_and_port(endpoint)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host.strip("*"), int(port.replace("*", "0"))), _Handler)
        except (OSError, TypeError) as error:
            raise ResourceError(f"can't serve metrics at {endpoint}: {getattr(error, 'strerror', error)}.") from error
        self.url = f"http{endpoint.removeprefix('tcp').rpartition(':')[0]}:{self.server_port}/metrics"
        threading.Thread(target=self.serve_forever, name="ringbatch metrics", daemon=True).start()

    def server_bind(self) -> None:
        """Without the look-up of this host's name, which takes long on a robot with no network."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._requests.acquire(False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:  # The client has gone.
            pass
        finally:
            self._requests.release()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Metrics
    timeout = 5

    def do_GET(self) -> None:
        route, prometheus = self.path.partition("?")[0], self.server.prometheus
        if route not in ("/metrics", "/health"):
            return self._reply(404, b"the routes are /metrics and /health\n")
        try:
            report = status(self.server.name, _ANSWER_WITHIN)
        except Error as error:
            return self._reply(503, f"{error}\n".encode())
        if route == "/health":
            return self._reply(200, b"ok\n")
        self._reply(200, prometheus.generate_latest(SimpleNamespace(collect=lambda: _families(report))))

    def log_message(self, *_: Any) -> None:
        """Scrapes would fill the log."""

    def _reply(self, code: int, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _families(report: dict[str, Any]) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    yield GaugeMetricFamily("ringbatch_uptime_seconds", "Since the daemon started.", report["uptime"])
    yield CounterMetricFamily("ringbatch_refusals_total", "Refusals that concern no stream.", report["refused"])
    if "daemons" in report:
        yield CounterMetricFamily(
            "ringbatch_cluster_moves_total", "Cameras and sources moved to another daemon.", report["moves"]
        )
        up = GaugeMetricFamily("ringbatch_daemon_up", "1 if a cluster's daemon answers.", labels=["daemon"])
        for daemon in report["daemons"]:
            up.add_metric([daemon["name"]], float(daemon["state"] == "up"))
        yield up
    for subject, metrics in _METRICS.items():
        rows = [
            ([name, *(str(row[label]) for label in _LABELS[subject])], row)
            for name, stream in report["streams"].items()
            for row in stream.get(f"{subject}s", [stream])
        ]
        rows += _unheard_cameras(report) if subject == "source" else ()
        yield from _filled(subject, metrics, ["stream", *_LABELS[subject]], rows)
    if cameras := report.get("cameras"):
        rows = [([name], row | {"up": row["state"] == "live"}) for name, row in cameras.items()]
        yield from _filled("camera", _CAMERA_METRICS, ["camera"], rows)
        rows = [([name, row["state"], row["last_error"] or ""], {"one": 1}) for name, row in cameras.items()]
        metrics = [("one", "info", "Always 1. Its labels have the camera's state and last error.")]
        yield from _filled("camera", metrics, ["camera", "state", "last_error"], rows)


def _unheard_cameras(report: dict[str, Any]) -> Iterator[tuple[list[str], Any]]:
    """A camera that has never given a frame must trip an alert on a source's age too."""
    streams = report["streams"].items()
    heard = {(name, row["source"]) for name, stream in streams for row in stream["sources"] if row["age"] is not None}
    for camera, row in report.get("cameras", {}).items():
        for stream in row["streams"]:
            name = f"{row['daemon']}/{stream}" if row.get("daemon") else stream
            if (name, camera) not in heard:
                yield [name, camera], {"age": row["age"]}


def _filled(
    subject: str, metrics: list[tuple[str, str, str]], label_names: list[str], rows: list[tuple[list[str], Any]]
) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    for key, name, meaning in metrics:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"ringbatch_{subject}_{name}", meaning, labels=label_names)
        for labels, row in rows:
            if row.get(key) is not None:
                family.add_metric(labels, float(row[key]))
        yield family
