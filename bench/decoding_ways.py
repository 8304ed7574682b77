"""Cameras to a detector's batches: through a daemon, as detectors' own loaders do it, and decoding alone."""

import contextlib
import itertools
import json
import math
import os
import subprocess
import threading
import time
from fractions import Fraction

import av
import cv2
import numpy as np
import psutil
import simplejpeg
import torch

import ringbatch as rb
from ringbatch.cli.benchmark.harness import Trial
from tests.support.helpers import COMMAND, PATIENCE, wait_until

RATE, SIDE = 30, 640
DETECTOR = {"spec": f"float32[3,{SIDE},{SIDE}]", "convert": {"resize": "letterbox", "scale": 1 / 255, "fill": 114}}
TINY = {"spec": "uint8[3,160,160]", "convert": {"resize": "letterbox", "fill": 114}}
SMALL = {"spec": "uint8[3,128,128]", "convert": {"resize": "letterbox"}}


def write_camera_clip(source, path, codec, size, frames=120, rate=RATE):
    """A real video coded as cameras do: no B-frames, a key frame a second, 4 Mbit/s at 1080p."""
    with av.open(str(source)) as given, av.open(str(path), "w") as output:
        options = (
            {"preset": "veryfast", "bf": "0", "g": str(rate)} if codec == "libx264" else {"qmin": "4", "qmax": "4"}
        )
        stream = output.add_stream(codec, rate, options=options)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.bit_rate = 2 * math.prod(size)
        stream.codec_context.pix_fmt = "yuv420p" if codec == "libx264" else "yuvj420p"
        for index, frame in enumerate(itertools.islice(given.decode(video=0), frames)):
            frame = frame.reformat(*size, stream.codec_context.pix_fmt, interpolation="BICUBIC")
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, rate), 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def packets_in(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


class Meter:
    """CPU seconds of this process and of some others, with their children."""

    def __init__(self, *pids):
        self._processes = [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(True))]
        self._began, self._cpu, self._first = time.perf_counter(), self._cpu_seconds(), self._clock_of_the_first()

    def trial(self, frames):
        return Trial(frames / (time.perf_counter() - self._began), (self._cpu_seconds() - self._cpu) / frames, 0, [])

    def trial_of_the_first(self, frames):
        """Of the first other process alone."""
        return Trial(0, (self._clock_of_the_first() - self._first) / frames, 0, [])

    def _clock_of_the_first(self):
        return time.clock_gettime(~self._processes[0].pid << 3 | 2) if self._processes else 0

    def memory(self):
        """Pages that several of the other processes share count once."""
        return sum(process.memory_full_info().pss for process in self._processes)

    def _cpu_seconds(self):
        clocks = [~process.pid << 3 | 2 for process in self._processes]  # As clock_getcpuclockid gives them.
        return time.process_time() + sum(map(time.clock_gettime, clocks))


@contextlib.contextmanager
def daemon(folder, stream, cameras=(), **settings):
    lines = [f"{key} = {json.dumps(value)}" for key, value in ({"name": "bench", "device": "cpu"} | settings).items()]
    lines += [f'streams.cam.spec = "{stream["spec"]}"']
    lines += [f"streams.cam.convert.{key} = {json.dumps(value)}" for key, value in stream.get("convert", {}).items()]
    lines += [f'cameras.cam{index}.url = "{url}"' for index, url in enumerate(cameras)]
    (config := folder / "bench.toml").write_text("\n".join(lines))
    with subprocess.Popen([*COMMAND, "serve", config], stdout=subprocess.PIPE, text=True) as process:
        try:
            while "ready" not in (line := process.stdout.readline()):
                assert line
            yield process.pid
        finally:
            process.terminate()


def pushed(folder, packets, encoding, laps=2):
    """One source, as fast as it goes."""
    with (
        daemon(folder, DETECTOR, capacity=16, overflow="block") as pid,
        rb.Producer("bench", "cam") as producer,
        rb.Consumer("bench", "cam", 4) as consumer,
    ):

        def push(sent):
            for packet in sent:
                producer.push_encoded(packet, encoding)

        def frames_from(sent):
            (pusher := threading.Thread(target=push, args=(sent,))).start()
            frames = sum(len(consumer.get(PATIENCE).tensor) for _ in range(len(sent) // 4))
            pusher.join()
            return frames

        frames_from(packets)  # The decoder is then idle, so it has done none of the timed work ahead.
        return Meter(pid).trial(frames_from(packets * laps))


def decoding_alone(packets, laps=2):
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count, meter = 1, Meter()
    padded = [av.Packet(len(data)) for data in packets]
    for packet, data in zip(padded, packets, strict=True):
        packet.update(data)
    return meter.trial(sum(len(decoder.decode(packet)) for packet in padded * laps))


def configured_cameras(folder, path, count, stream=DETECTOR, seconds=2.0, device="cpu"):
    """Each at its own pace. The trial's bytes are those of the daemon and its decoders, without the ring."""
    with (
        daemon(folder, stream, [path] * count, capacity=4 * count, device=device) as pid,
        rb.Consumer("bench", "cam", count, start="now") as consumer,
    ):
        wait_until(lambda: all(row["frames"] > 3 * RATE // 2 for row in rb.status("bench")["cameras"].values()))
        consumer.get(PATIENCE)
        lost, meter = rb.status("bench")["streams"]["cam"]["gaps"], Meter(pid)
        trial = meter.trial(sum(len(consumer.get(PATIENCE).tensor) for _ in range(round(seconds * RATE))))
        report = rb.status("bench")["streams"]["cam"]
        assert report["gaps"] == lost, "this machine is too slow or too busy for so many cameras"
        return trial._replace(peak_bytes=meter.memory() - report["memory_bytes"] // 2)  # This process has the rest.


def small_cameras(folder, url, count, rate, seconds=3):
    """A trial of all processes, and one of the daemon's own."""
    with (
        daemon(folder, TINY, [url] * count, capacity=4 * count) as pid,
        rb.Consumer("bench", "cam", count, start="now") as consumer,
    ):
        wait_until(lambda: all(row["frames"] > rate for row in rb.status("bench")["cameras"].values()))
        with contextlib.suppress(rb.Timeout):
            while consumer.get(0):
                pass
        lost, meter = rb.status("bench")["streams"]["cam"]["gaps"], Meter(pid)
        frames = sum(len(consumer.get(PATIENCE).tensor) for _ in range(seconds * rate))
        trials = meter.trial(frames), meter.trial_of_the_first(frames)
        assert rb.status("bench")["streams"]["cam"]["gaps"] == lost, "this machine is too busy for so many cameras"
        return trials


def small_opencv_threads(url, count, rate, seconds=3):
    """Each thread keeps its camera's newest frame, and the model's thread letterboxes and stacks them at their rate."""
    cv2.setNumThreads(0)
    # Else each takes a second to open, one after the other.
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "rtsp_transport;tcp|analyzeduration;1|fpsprobesize;0"
    newest, counts, stop = [None] * count, [0] * count, threading.Event()

    def read(index):
        began = time.monotonic() + index / count / rate
        for tick, newest[index] in enumerate(video_capture(url, threads=1), 1):
            counts[index] = tick
            if stop.is_set():
                return
            if "://" not in str(url):
                time.sleep(max(0, began + tick / rate - time.monotonic()))

    threads = [threading.Thread(target=read, args=(index,), daemon=True) for index in range(count)]
    for thread in threads:
        thread.start()
    wait_until(lambda: min(counts) > rate)
    meter, began = Meter(), time.monotonic()
    for tick in range(1, seconds * rate + 1):
        time.sleep(max(0, began + tick / rate - time.monotonic()))
        images = np.stack([letterbox(frame, 160) for frame in newest])
        torch.from_numpy(np.ascontiguousarray(images[..., ::-1].transpose(0, 3, 1, 2)))
    trial = meter.trial(seconds * rate * count)
    stop.set()
    for thread in threads:
        thread.join()
    return trial


def lone_camera_latency(folder, path, stream, frames=90):
    """From the moment at which a file's packet is due, which is its stamp, to its frame in the model's hands."""
    with daemon(folder, stream, [path], capacity=8), rb.Consumer("bench", "cam", start="now") as consumer:
        stamps = (int(consumer.get(PATIENCE).stamps[0]) for _ in range(RATE + frames))
        return Trial(0, 0, 0, [(time.time_ns() - stamp) / 1e9 for stamp in stamps][RATE:])


def publish_processes(folder, path, count):
    """The trial's bytes are those of the publishers alone."""
    with daemon(folder, {"spec": SMALL["spec"]}), contextlib.ExitStack() as stack:
        command = [*COMMAND, "publish", "bench", "cam", path, "--loop", "--source"]
        children = [subprocess.Popen([*command, str(index)], stderr=subprocess.DEVNULL) for index in range(count)]
        for child in children:
            stack.enter_context(child)
            stack.callback(child.kill)
        wait_until(
            lambda: sum(row["frames"] > RATE for row in rb.status("bench")["streams"]["cam"]["sources"]) == count
        )
        return Trial(0, 0, Meter(*(child.pid for child in children)).memory(), [])


def video_capture(path, threads=0):
    """OpenCV's reader, which loops a file. It has a thread for each core by default, which small pictures waste."""
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    while True:
        found, frame = capture.read()
        if found:
            yield frame
        else:
            capture.set(cv2.CAP_PROP_POS_FRAMES, 0)


def imdecode(packets):
    return (cv2.imdecode(np.frombuffer(packet, np.uint8), cv2.IMREAD_COLOR) for packet in itertools.cycle(packets))


def pyav(path):
    while True:
        with av.open(str(path)) as container:
            container.streams.video[0].thread_count = 1
            yield from container.decode(video=0)


def half_size_jpegs(packets):
    return (simplejpeg.decode_jpeg(packet, min_height=540, min_width=960) for packet in itertools.cycle(packets))


def thread_for_each_camera(readers, makes_batches=True, seconds=2.0, device="cpu"):
    """Each thread keeps its camera's newest frame. The model's thread letterboxes and stacks them."""
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    count, newest, warm_up = round(seconds * RATE), [None] * len(readers), RATE // 2
    all_have_one, began = threading.Barrier(len(readers) + 1), time.monotonic()

    def read(index):
        for tick in range(warm_up + count):
            time.sleep(max(0, began + tick / RATE - time.monotonic()))
            newest[index] = next(readers[index])
            all_have_one.wait()

    threads = [threading.Thread(target=read, args=(index,)) for index in range(len(readers))]
    for thread in threads:
        thread.start()
    for tick in range(warm_up + count):
        if tick == warm_up:
            meter = Meter()
        all_have_one.wait()
        if makes_batches:
            images = np.stack([letterbox(frame) for frame in list(newest)])
            batch = torch.from_numpy(np.ascontiguousarray(images[..., ::-1].transpose(0, 3, 1, 2)))
            batch = batch.to(device).float().div_(255)
            assert batch.shape == (len(readers), 3, SIDE, SIDE)
    trial = meter.trial(count * len(readers))
    for thread in threads:
        thread.join()
    return trial


def letterbox(frame, side=SIDE):
    height = round(frame.shape[0] * side / frame.shape[1])
    top, small = (side - height) // 2, cv2.resize(frame, (side, height))
    return cv2.copyMakeBorder(small, top, side - height - top, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
