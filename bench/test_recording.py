"""Recordings and history: their size, their cost to a stream, and the time to open one."""

import functools
import os
import subprocess
import time
from fractions import Fraction

import av
import msgpack
import numpy as np
import psutil
import pytest
from mcap.writer import CompressionType
from mcap.writer import Writer as PlainWriter

import ringbatch as rb
from bench.ratios import ROWS
from ringbatch.cli.benchmark.harness import Trial
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.writer import WriteOptions, Writer
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from tests.support.helpers import COMMAND

MODEL = 'spec = "float32[3,640,640]"\nconvert = { resize = "letterbox", scale = 0.00392157 }'
INFO = {"K": [900, 0, 960, 0, 900, 540, 0, 0, 1]}
RATE = 30


def scene(number, size):
    """Drifting shapes with a sensor's noise."""
    random = np.random.default_rng(number)
    coarse = av.VideoFrame.from_ndarray(np.random.default_rng(0).integers(0, 250, (18, 32, 3), np.uint8))
    pixels = coarse.to_ndarray(height=size[0], width=size[1], format="rgb24")
    return np.roll(pixels, 4 * number, 1) + random.integers(0, 6, pixels.shape, np.uint8)


@functools.cache
def camera(size=(1080, 1920), bit_rate=4_000_000):
    """Two seconds of H.264 from one key frame, which can be sent again and again. It has no filler for zstd to save."""
    first_try = 4 * sum(map(len, encoded(size, bit_rate)))  # The encoder stays well under its rate in so short a clip.
    return encoded(size, int(1.01 * bit_rate * bit_rate / first_try))


def encoded(size, bit_rate):
    encoder = av.CodecContext.create("libx264", "w")
    (encoder.height, encoder.width), encoder.pix_fmt, encoder.time_base = size, "yuv420p", Fraction(1, RATE)
    encoder.bit_rate, encoder.framerate, kilobits = bit_rate, Fraction(RATE), bit_rate // 1000
    rate = f"vbv-maxrate={kilobits}:vbv-bufsize={kilobits}:keyint={2 * RATE}:scenecut=0"
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "x264-params": rate}
    packets = []
    for number in range(2 * RATE):
        (frame := av.VideoFrame.from_ndarray(scene(number, size))).pts = number
        packets += map(bytes, encoder.encode(frame))
    return packets


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    """Starts `ringbatch serve` with streams of these settings."""
    monkeypatch.setenv("RINGBATCH_DIR", str(tmp_path))
    started = []

    def start(**streams):
        tables = "".join(f"[streams.{name}]\n{settings}\n" for name, settings in streams.items())
        (tmp_path / "robot.toml").write_text(f'device = "cpu"\ncapacity = 16\nhold = 0\n{tables}')
        started.append(subprocess.Popen([*COMMAND, "serve", tmp_path / "robot.toml"], stdout=subprocess.PIPE))
        while b"ready" not in (line := started[0].stdout.readline()):
            assert line
        return psutil.Process(started[0].pid)

    yield start
    for process in started:
        with process:
            process.terminate()


def send(producer, packets, repeats=1):
    for packet in packets * repeats:
        producer.push_encoded(packet, "h264", timeout=60)
    producer.flush(60)


def row(case, ours, theirs, value, at_most):
    ROWS.append(
        f"| {case} | {ours} | {theirs} | {value:.3g} | ≤ {at_most}, {'met' if value <= at_most else '**missed**'} |"
    )


def rounds_of(compare, **ways):
    """Each way does its work and returns how many frames that was."""

    def timed(way):
        began = time.perf_counter()
        return Trial(way() / (time.perf_counter() - began), 0, 0, [])

    def measure(rounds):
        trials = {key: [] for key in ways}
        for number in range(-1, rounds):
            for key in list(ways)[:: 1 if number % 2 else -1]:
                trials[key] += [timed(ways[key])][: number >= 0]
        return trials

    compare.take(measure)


@pytest.mark.parametrize(
    ("size", "bit_rate"), [((1080, 1920), 4_000_000), ((360, 640), 500_000)], ids=["1080p", "360p"]
)
def test_size_of_a_live_recording(daemon, tmp_path, size, bit_rate):
    daemon(cam=MODEL)
    path, packets = tmp_path / "run.mcap", camera(size, bit_rate)
    words = [*COMMAND, "record", "robot", path, "--format", "ros2"]
    with (
        subprocess.Popen(words, stderr=subprocess.PIPE) as recorder,
        rb.Producer("robot", "cam", info=INFO) as producer,
    ):
        assert recorder.stderr.readline().startswith(b"recording")
        began = time.monotonic()
        for number, packet in enumerate(packets * 4):  # At the camera's pace, which decides the number of chunks.
            time.sleep(max(0, began + number / RATE - time.monotonic()))
            producer.push_encoded(packet, "h264", timeout=60)
        producer.end()
    assert len(rb.Recording(path)) == 4 * len(packets)
    ours, theirs = path.stat().st_size, 4 * sum(map(len, packets))
    case = f"8 s of {size[0]}p H.264 at {theirs / 1e6:.1f} Mbit/s"
    row(case, f"recording, {ours:,} bytes", f"its bitstream, {theirs:,}", ours / theirs, 1.2)


def test_memory_of_30_s_of_four_cameras(daemon):
    """It sends 32 s, since a history also has the packets back to a key frame, and does so as fast as they decode."""
    process = daemon(cam='spec = "uint8[3,90,160]"\nconvert = { resize = "stretch" }\nhistory = 600')
    producers = [rb.Producer("robot", "cam", source=f"camera {number}", info=INFO) for number in range(4)]
    with rb.Producer("robot", "cam") as first:
        send(first, camera()[:1])
    before = process.memory_info().rss
    for packet in camera() * 16:
        for producer in producers:
            producer.push_encoded(packet, "h264", timeout=60)
    for producer in producers:
        producer.close(60)
    grown, counted = process.memory_info().rss - before, rb.status("robot")["streams"]["cam"]["history"]["bytes"]
    assert counted > 4 * 16 * sum(map(len, camera()))
    row(
        f"history of four 1080p cameras at {sum(map(len, camera())) * 4 / 1e6:.1f} Mbit/s",
        f"{grown / 1e6:.0f} MB resident, {counted / 1e6:.0f} counted",
        "100 MB",
        grown / 1e8,
        1,
    )


INGEST = {
    "1080p H.264 to float32 3x640x640": (MODEL, None, 0),
    "raw 1080p to float32 3x640x640": (MODEL, np.uint8, (1080, 1920, 3)),
    "uint8 3x256x224, unconverted": ('spec = "uint8[3,256,224]"', np.uint8, (3, 256, 224)),
    "float32[10], one by one": ('spec = "float32[10]"', np.float32, (10,)),
}


@pytest.mark.parametrize("case", INGEST)
def test_what_history_costs_a_stream_at_full_speed(compare, daemon, case):
    settings, dtype, shape = INGEST[case]
    daemon(kept=f"{settings}\nhistory = 1", plain=settings)
    frame = dtype and np.ones(shape, dtype)

    def pushed(producer):
        if not dtype:
            send(producer, camera(), 2)
            return 2 * len(camera())
        for _ in range(count := min(20_000, 1_000_000_000 // frame.nbytes)):
            producer.push(frame, timeout=60)
        producer.flush(60)
        return count

    with rb.Producer("robot", "kept") as kept, rb.Producer("robot", "plain") as plain:
        rounds_of(compare, with_history=lambda: pushed(kept), without=lambda: pushed(plain))
    compare.ratio(f"ingest, {case}", "with_history", "without", at_least=0.95)


@pytest.mark.parametrize("format", ["ringbatch", "ros2"])
def test_opening_a_file_ten_times_as_long(compare, tmp_path, format):
    """One minute against ten: an IMU at 200 Hz, or a small camera."""
    packets, is_video = camera((360, 640), 500_000), format == "ros2"
    about = {"spec": "uint8[3,90,160]", "convert": {"resize": "stretch"}} if is_video else {"spec": "float32[10]"}
    rate, readings = RATE if is_video else 200, np.random.default_rng(0).random((997, 10), np.float32)

    def opener(minutes):
        with Writer(
            path := tmp_path / f"{minutes}.mcap", WriteOptions({"s": RecordedStream.of(about)}, format)
        ) as writer:
            for seq in range(60 * minutes * rate):
                entry = Entry("s", seq, label := Label("s", seq, seq), {"": Offer("float32", readings[seq % 997])})
                if is_video:
                    entry = Entry("s", seq, label, {}, False, Packet("h264", packets[seq % 60], label, not seq % 60))
                writer.write(entry)
                if (seq + 1) % (rate // 2) == 0:
                    writer.end_chunk()
        middle = 30 * minutes * rate
        return lambda: sum(rb.Recording(path)[middle].seq == middle for _ in range(100))

    rounds_of(compare, ten_minutes=opener(10), one_minute=opener(1))
    compare.ratio(f"open and read one frame, {format}", "ten_minutes", "one_minute", at_least=0.9)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_compression_keeps_up_with_a_writer_that_has_none(compare, tmp_path, dtype):
    """The peer writes the same messages with the mcap library, uncompressed, and syncs at the end."""
    frames = [scene(number, (480, 640)).transpose(2, 0, 1).astype(dtype, order="C") for number in range(8)]
    count, path = 300_000_000 // frames[0].nbytes, tmp_path / "run.mcap"
    options = WriteOptions({"s": RecordedStream.of({"spec": f"{dtype}[3,480,640]"})}, overwrite=True, hurried=True)

    def ours():
        with Writer(path, options) as writer:
            for seq in range(count):
                writer.write(Entry("s", seq, Label("s", seq, seq), {"": Offer(dtype, frames[seq % 8])}))
        return count

    def theirs():
        path.unlink(missing_ok=True)
        with path.open("wb") as file:
            writer = PlainWriter(file, 4 << 20, CompressionType.NONE)
            writer.start()
            channel, fields = writer.register_channel("s", "msgpack", 0), [{"dtype": dtype, "shape": [3, 480, 640]}]
            for seq in range(count):
                message = {"seq": seq, "fields": fields, "payloads": [frames[seq % 8].reshape(-1).view(np.uint8).data]}
                writer.add_message(channel, seq, msgpack.packb(message), seq)
            writer.finish()
            file.flush()
            os.fsync(file.fileno())
        return count

    rounds_of(compare, recorder=ours, uncompressed=theirs)
    compare.ratio(f"writing {dtype} 3x480x640 at full speed", "recorder", "uncompressed", at_least=1)
