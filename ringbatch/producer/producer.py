"""The public producer."""

import contextlib
import functools
import itertools
import os
import socket
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ringbatch.errors import ClosedError, ConfigError, Error, ResourceError, Timeout, checks
from ringbatch.frames import labels
from ringbatch.frames.check import FrameCheck, packed_metas
from ringbatch.frames.chunk import Chunk, Label, Stamps
from ringbatch.frames.packet import Encoded, Packet, encoding_named, packet_bytes
from ringbatch.frames.spec import Spec
from ringbatch.producer.backlog import Admit
from ringbatch.producer.lane_link import LaneLink
from ringbatch.producer.link import Identity, Link
from ringbatch.producer.loan import Loan
from ringbatch.producer.loan_request import Request, Size
from ringbatch.producer.send_loop import CLOSE_PATIENCE, SLICE, SendLoop
from ringbatch.producer.zmq_link import ZmqLink
from ringbatch.protocol import keys, replies
from ringbatch.protocol.messages import UNNAMED_VERSION
from ringbatch.runtime import deadline
from ringbatch.runtime.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.transform.packets import check_takes_packets
from ringbatch.version import __version__

_numbers = itertools.count()


class Producer:
    """Sends frames to a stream of a daemon, which may start later.

    `name` is the daemon's name, for shared memory on this host, or its `--listen` endpoint, for ZeroMQ. If that has a
    key, `key` is this producer's .key_secret file, and `server_key` the daemon's .key file. With
    `clock="daemon"`, stamps are moved from this host's wall clock to the daemon's.
    """

    # A replay sets these.
    _sends_finished_frames = False
    _first_seq = 0

    def __init__(
        self,
        name: str,
        stream: str,
        *,
        source: str | None = None,
        key: str | os.PathLike[str] | None = None,
        server_key: str | os.PathLike[str] | None = None,
        info: Mapping[Any, Any] | None = None,
        clock: str = "own",
    ) -> None:
        if source is None:
            source = f"{socket.gethostname()}-{os.getpid()}-{next(_numbers)}"
        self.source = labels.source(source)
        self.info = info
        identity = Identity(checks.name("stream", stream), source, self._first_seq, self._sends_finished_frames)
        curve = keys.client(key, server_key)
        remote = isinstance(name, str) and ":" in name
        corrects = checks.choice("clock", clock, ("own", "daemon")) == "daemon"
        self._link: Link = ZmqLink(name, identity, curve, corrects) if remote else LaneLink(name, identity)
        self._clock = self._link.clock if corrects and isinstance(self._link, ZmqLink) else None
        self._by_lane = not remote
        self._send_loop = SendLoop(self._link)
        weakref.finalize(self, self._send_loop.let_go)
        self._reported = 0

    @property
    def info(self) -> Any:
        """What the source says about itself, such as its calibration. Set it again to change it for later frames."""
        return labels.unpack_meta(self._info)

    @info.setter
    def info(self, info: Mapping[Any, Any] | None) -> None:
        self._info = labels.pack_meta(info, "info")

    @property
    def dropped(self) -> int:
        """Frames that the daemon failed to write or, under "overwrite", was too slow or out of reach for."""
        return self._link.dropped

    def connect(self, timeout: float | None = None) -> Spec:
        """Waits for the daemon, and returns the stream's spec. The other methods connect by themselves."""
        self._send_loop.run(
            timeout, self._wait_for_clock if self._clock and not self._clock.estimate else self._connect
        )
        assert self._link.check
        return self._link.check.spec

    def push(
        self,
        frame: Any,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends one frame. The caller's buffer is free again on return."""
        stamp, loop = time.time_ns() if stamp is None else labels.stamp(stamp), self._send_loop
        if timeout is not None:
            checks.seconds("timeout", timeout)
        usual = meta is None and type(frame) is np.ndarray and self._by_lane and not loop.closed
        if not usual or not loop.push_usual(frame, stamp, self._info):
            self._submit(_one_frame, frame, stamp, meta, timeout)

    def push_encoded(
        self,
        packet: Any,
        encoding: str,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends the bytes of one picture in "jpeg", "png", "h264" or "h265", which the daemon decodes.

        A packet of video is one access unit with start codes (Annex B). They must come in decoding order.
        """
        label = self._label(labels.stamp(stamp), meta, timeout)
        encoding = encoding_named(encoding)
        self._push_packet(Packet(encoding, packet_bytes(packet, encoding), label), timeout)

    def extend(
        self,
        frames: Any,
        *,
        stamps: Any = None,
        meta: Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends any number of frames, stacked or in a list. If one is refused, none is sent.

        `meta` is one dict for all the frames, or a list with one for each.
        """
        metas = packed_metas(meta)
        admit = functools.partial(FrameCheck.chunks, metas=metas)
        self._submit(admit, frames, labels.stamps(stamps), meta if metas is None else None, timeout)

    def loan(
        self,
        length: Size | Mapping[str, Size] | None = None,
        *,
        shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        dtype: Any = None,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> contextlib.AbstractContextManager[Any]:
        """An array, or a dict of them, to fill in place: sent on leaving the block, and dropped on an exception.

        It starts out with an earlier frame's bytes. A ragged field needs its `length`. An image to convert needs its
        `shape`, which can also come first, and may need its `dtype`. Each can be a dict with a value for each field.
        """
        label = self._label(labels.stamp(stamp), meta, timeout)
        return Loan(self._send_loop, Request(length, shape, dtype), label, timeout)

    def receive(self, timeout: float | None = None) -> replies.Reply:
        """The next reply of a model to one of its frames, with `value`, `seq` and `stamp`. Other threads may push."""
        until, is_last_look = deadline.after(timeout), False
        while not is_last_look:
            is_last_look = deadline.passed(until)
            answer, descriptor = self._send_loop.run(timeout and deadline.left(until), self._take_reply)
            if answer:
                return replies.unpack(answer)
            self._link.inbox.wait(descriptor, min(until, deadline.after(SLICE)))
        raise Timeout(
            f"no reply came within {timeout} s" + f", and no answer from {self._link}" * (not self._link.lane) + "."
        )

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the ring has every frame sent so far, or raises."""
        link = self._link
        self._send_loop.run(timeout, self._send_loop.confirm, link.published)
        dropped, self._reported = link.dropped - self._reported, link.dropped
        if dropped:
            slow = 'was slow or out of reach. To wait instead, give push a timeout, or the stream overflow = "block".'
            failed = "couldn't write some, or couldn't decode their packets. `ringbatch status` says why."
            cause = failed if link.failed else slow
            raise ResourceError(f"{dropped} frames were dropped, as {link} {cause}")

    def end(self, timeout: float | None = None) -> None:
        """Ends the stream, once its other producers have ended or left: consumers' loops finish."""
        self._submit(None, None, 0, None, timeout)

    def close(self, timeout: float | None = CLOSE_PATIENCE) -> None:
        """Waits for the daemon to have the frames sent so far, raising `Timeout` if it doesn't, and disconnects."""
        self._send_loop.close(timeout)

    def __enter__(self) -> "Producer":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            with contextlib.suppress(Error):  # It would hide the exception on its way up.
                self.close(timeout=SLICE)

    def _push_packet(self, packet: Packet, timeout: float | None = None) -> None:
        """As it is: its frame gets the seq, stamp, meta and info of its label, and this producer's source."""
        label = Label(self.source, None, packet.label.stamp(0), packet.label.meta, False, packet.label.info)
        more: dict[str, Any] = {"shown": packet.shown, "frame_seq": packet.label.seq}
        chunk = Encoded(1, [], (), label, encoding=packet.encoding, data=packet.data, **more)
        self._send_loop.run(timeout, self._send_loop.submit, _one_packet, chunk, label)

    def _connect(self, until: float, timeout: float | None) -> None:
        self._link.pump(0.0)
        self._send_loop.wait(lambda: self._link.lane, until, timeout)

    def _label(self, stamps: Stamps, meta: object, timeout: float | None) -> Label:
        if clock := self._clock:
            if not clock.is_known.is_set():
                self._send_loop.run(timeout, self._wait_for_clock)
            given = np.frombuffer(stamps, "<i8") if isinstance(stamps, bytes) else np.array([stamps], np.int64)
            stamps = clock.corrected(given).tobytes() if isinstance(stamps, bytes) else int(clock.corrected(given)[0])
        return Label(self.source, None, stamps, None if meta is None else labels.pack_meta(meta), False, self._info)

    def _wait_for_clock(self, until: float, timeout: float | None) -> None:
        assert self._clock
        while not self._clock.is_known.is_set():
            self._connect(until, timeout)
            self._check_version('clock="daemon"')
            if not self._clock.is_known.wait(deadline.left(until, SLICE)) and deadline.passed(until):
                raise Timeout(f"the clock of {self._link} was not yet measured after {timeout} s.")
            if self._send_loop.closed:
                raise ClosedError(self._send_loop.closed)

    def _take_reply(self, until: float, timeout: float | None) -> tuple[replies.Answer | None, int | None]:
        answer = self._link.take_reply()
        self._check_version("receive")
        return answer, None if answer else self._link.descriptor()

    def _check_version(self, feature: str) -> None:
        if self._link.daemon_version == UNNAMED_VERSION:
            versions = f"is of ringbatch {UNNAMED_VERSION}, and this producer of {__version__}"
            raise ConfigError(f"{self._link} {versions}. Upgrade the daemon to use {feature}.")

    def _submit(self, admit: Admit, frames: Any, stamps: Stamps, meta: object, timeout: float | None) -> None:
        label = self._label(stamps, meta, timeout) if admit else Label(self.source, None, 0)
        if type(frames) is np.ndarray:
            self._send_loop.run(timeout, self._send_loop.submit, admit, frames, label)
        else:
            with relaxed_if_torch_uses_cuda():
                self._send_loop.run(timeout, self._send_loop.submit, admit, frames, label)


def _one_packet(check: FrameCheck, packet: Encoded, label: Label) -> list[Chunk]:
    check_takes_packets(check, label.source, packet.encoding, len(packet.data))
    return [packet]


def _one_frame(check: FrameCheck, frame: Any, label: Label) -> list[Chunk]:
    return [check.frame(frame, label)]
