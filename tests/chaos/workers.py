"""Producers of frames that check themselves, and consumers that account for every one."""

import contextlib
import functools
import itertools
import logging
import random
import signal
import threading
import time
import traceback
import zlib
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import ringbatch as rb
from ringbatch.files.recording.output import Output
from ringbatch.files.recording.recorder import Recorder
from ringbatch.runtime.turn import Turn
from tests.support import video

WORDS = 4200  # Large enough to be written into the ring directly.
LONGEST_CALL = 5
SPEC = f"int64[{WORDS}]"
_STEPS = np.arange(WORDS) * 2654435761


def frame(source, seq, dropped):
    words = (_STEPS + (seq << 20)) ^ zlib.crc32(source.encode())
    words[0] = dropped
    return words


def serve(pipe, config):
    logging.disable()
    with rb.Server(config) as server:
        while True:
            lost = server.reload(varied(config, random.Random(pipe.recv()))).get("lost", [])
            assert all(line.endswith("stream extra") for line in lost), lost


def varied(config, dice):
    """Any setting of the audited streams may change, except their spec and the policy that they are audited by."""
    streams = {}
    for name, stream in config["streams"].items():
        choices = {"capacity": [16, 32, 45], "hold": [64, 70], "direct": [True, False], "history": [0, 0.5, 1]}
        choices |= {"consumer_timeout": [None, 600], "consumers": [1, 2] if name == "block" else [1]}
        if "convert" in stream:
            changes = {}, {"originals": True, "max_bytes": 99_999}, {"max_bytes": 200_000}
            choices["convert"] = [video.CONVERT | change for change in changes]
        streams[name] = stream | {key: dice.choice(values) for key, values in choices.items() if dice.random() < 0.5}
    camera = config["cameras"]["0.camera"] | {"info": {"n": dice.random()}, "fps": dice.choice([None, 25])}
    cameras = {"0.camera": camera}
    if size := dice.randrange(4):
        streams["extra"] = {"spec": f"uint8[3,{8 * size},8]", "convert": video.CONVERT}
        cameras = {"0.camera": camera | {"streams": ["camera", "extra"]}, "extra": camera | {"streams": ["extra"]}}
    return config | {"streams": streams, "cameras": cameras}


def interrupt_when_told(pipe):
    """Each message brings a Ctrl-C, at a moment when the main thread is at work inside ringbatch."""

    def handler(_, frame):
        if any(outer.f_code is Turn.run.__code__ for outer, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def listen():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        while True:
            signal.setitimer(signal.ITIMER_REAL, 0.001 + pipe.recv() / 100, 0.0005)

    signal.signal(signal.SIGALRM, handler)
    threading.Thread(target=listen, daemon=True).start()


def produce(pipe, address, stream, source):
    logging.disable()
    dice, seq = random.Random(source), None
    producer = rb.Producer(address, stream, source=source)
    interrupt_when_told(pipe)
    while True:
        try:
            if seq is None:
                producer.connect()
                seq = producer._link.seq  # An interrupted call may have sent some of its frames.
            count = dice.choice([0, 1, 1, 1, LONGEST_CALL])
            frames = [frame(source, seq + n, producer.dropped) for n in range(count or 1)]
            if count == 0:
                with producer.loan() as slot:
                    slot[...] = frames[0]
            elif count == 1:
                producer.push(frames[0])
            else:
                producer.extend(np.stack(frames))
            seq += len(frames)
        except KeyboardInterrupt:
            seq = None
        time.sleep(0.02)


@dataclass
class Track:
    """One source, during one life of the daemon."""

    seq: int
    first_dropped: int
    # The frames that were gone by each of its last few.
    recent: deque = field(default_factory=lambda: deque([0], maxlen=LONGEST_CALL + 1))
    unexplained: int = 0


class Auditor:
    def __init__(self, lossless):
        self.lossless = lossless
        self.highest, self.tracks, self.missed = {}, {}, 0
        self.in_doubt = 0  # Frames of the batches that Ctrl-C may have cost since the last that came.
        self.skipped = 0  # By the seqs of a lossless stream.

    def check(self, batch):
        if batch.restarted:
            self.tracks, self.missed, self.skipped = {}, 0, 0
        if self.tracks:  # Else it counts frames from before this consumer's first.
            assert not self.lossless or batch.missed <= self.in_doubt, f"a block stream missed {batch.missed}"
            self.missed += batch.missed
        self.in_doubt = 0
        for source, seq, dropped in verified(batch):
            assert seq > self.highest.get(source, -1) or batch.redelivered, f"{source} repeated {seq} unmarked"
            self.highest[source] = max(seq, self.highest.get(source, -1))
            track = self.tracks.setdefault(source, Track(seq - 1, dropped))
            assert seq > track.seq, f"{source} went from {track.seq} to {seq}"
            self.skipped += seq - track.seq - 1
            assert not self.lossless or (self.skipped <= self.missed and not dropped), (
                f"{source} jumped from {track.seq} to {seq}"
            )
            # A frame is made before the call that may find a loss. The call after that knows of it.
            track.recent.append(track.recent[-1] + seq - track.seq - 1)
            track.seq, track.unexplained = seq, max(0, track.recent[0] - (dropped - track.first_dropped))
        unexplained = sum(track.unexplained for track in self.tracks.values())
        assert unexplained <= self.missed, f"{unexplained} frames are gone, but only {self.missed} were counted"


def verified(batch):
    rows = batch.tensor.numpy()
    for source, seq, row in zip(batch.sources, batch.seqs.tolist(), rows, strict=True):
        assert np.array_equal(row, frame(source, seq, row[0])), f"frame {seq} of {source} is torn"
        yield source, seq, int(row[0])


def consume(pipe, stream, batch_size, heard, first_slot):
    """Counts in `heard` the frames of each producer, whose source starts with its number."""
    logging.disable()
    torch.set_num_threads(1)
    auditor, kept, life = Auditor(stream.startswith("block")), deque(maxlen=1), 1
    try:
        consumer = rb.Consumer("chaos", stream, batch_size, max_wait=0.05)
        interrupt_when_told(pipe)
        for number in itertools.count():
            try:
                batch = consumer.get()
            except KeyboardInterrupt:
                auditor.in_doubt += batch_size
                continue
            # A reload is no excuse for anything, so only a new daemon counts as a restart.
            batch.restarted, life = life != consumer._link.life, consumer._link.life
            if stream == "camera":
                assert all(map(video.is_whole, batch.tensor)), "a camera's frame is torn"
            else:
                auditor.check(batch)
            for source in batch.sources:
                heard[first_slot + int(source.partition(".")[0])] += 1
            if number % 50 == 0 and stream != "camera":
                for old in kept:  # It has outlived some laps, and maybe its daemon.
                    list(verified(old))
                kept.append(batch)
    except Exception as error:
        pipe.send(repr(error))
        raise


def reporting(role):
    @functools.wraps(role)
    def run(pipe, *arguments):
        logging.disable()
        torch.set_num_threads(1)
        try:
            role(*arguments)
        except Exception as error:
            pipe.send(repr(error))
            raise

    return run


@reporting
def work_in_a_group(stream, heard, slot):
    with rb.Consumer("chaos", stream, 3, max_wait=0.05, group="workers") as consumer:
        life = 0
        for batch in consumer:
            list(verified(batch))
            assert life != consumer._link.life or not batch.missed, f"a worker missed {batch.missed}"
            life, heard[slot] = consumer._link.life, heard[slot] + len(batch)


@reporting
def send_video(address, source):
    with rb.Producer(address, "video", source=source) as producer:
        for lap in itertools.count():
            for number, packet in video.clip("h264", 50, 2):
                producer.push_encoded(packet, "h264", stamp=50 * lap + number)
                time.sleep(0.01)


@reporting
def watch_video(heard, slot, upsets):
    """`upsets` counts the deaths of daemons and decoders, which alone may cost a picture."""
    last = {}
    for batch in rb.Consumer("chaos", "video"):
        source, stamp, picture = batch.sources[0], int(batch.stamps[0]), batch.tensor[0]
        assert video.is_whole(picture) and video.number_of(picture) == stamp % 50, f"picture {stamp} is torn"
        # A producer that is killed may leave its decoder with the end of a run of B-frames, and not the rest.
        before, gone = last.get(source, (stamp - 1, 0))
        assert upsets.value or (stamp > before and not gone), f"{source} went from {before} to {stamp}"
        last[source], heard[slot] = (stamp, stamp - before - 1), heard[slot] + 1


@reporting
def record(stream, folder, heard, slot, upsets):
    """Again and again, for a second each time."""
    path = Path(folder, "run.mcap")
    while True:
        until = time.monotonic() + 1
        try:
            output = Output(rb.status("chaos"), path, stream, None, "ringbatch", True, print, hurried=False)
            with contextlib.closing(Recorder("chaos", output, None)) as recorder, output:
                recorder.run(lambda until=until: time.monotonic() > until)
        except rb.ResourceError:  # The daemon is away.
            time.sleep(0.1)
            continue
        last = {}
        for item in rb.Recording(path) if output.frames else ():
            assert np.array_equal(item.frame, frame(item.source, item.seq, item.frame[0])), "a recorded frame is torn"
            assert upsets.value or item.seq == last.get(item.source, item.seq - 1) + 1, "the recording has a hole"
            last[item.source], heard[slot] = item.seq, heard[slot] + 1
