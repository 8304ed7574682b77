"""The embedded ring: a stream that threads of one process share."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ringbatch.consumer.batch.batch import Batch
from ringbatch.consumer.consumer import Consumer, Sampler
from ringbatch.consumer.local import LocalLink, Shared
from ringbatch.errors import ClosedError, ConfigError, Error, Timeout
from ringbatch.frames import labels
from ringbatch.frames.check import packed_metas
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.frames.packet import encoding_named, packet_bytes
from ringbatch.frames.spec import Spec
from ringbatch.ring.memory.store import FILLS_AT_ONCE
from ringbatch.ring.placement import Ticket
from ringbatch.ring.settings import DEFAULT_CAPACITY, RingSettings
from ringbatch.ring.stream import Segment, Stream
from ringbatch.runtime import deadline, forks
from ringbatch.runtime.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.runtime.turn import Turn
from ringbatch.transform.conversion import converting, stored_spec, warm_up, warn_of_missing_scale
from ringbatch.transform.image_check import check_for
from ringbatch.transform.packets import check_takes_packets
from ringbatch.video.local import LocalDecoder
from ringbatch.video.target import Target

# Finalizers can't wake anyone, so a waiting writer looks this often for ended leases and for abandoned consumers.
_LEASE_POLL = 0.002
_CONSUMER_POLL = 0.25
_CLOSE_PATIENCE = 5.0
# Past this many sources of packets, the first loses its decoder, and goes on at its next key frame.
_MAX_DECODERS = 512


class Ring:
    """A preallocated ring of frames. Any thread may push, and any thread may read through `consumer()`."""

    def __init__(
        self,
        spec: str | Mapping[str, str] | Spec,
        capacity: int = DEFAULT_CAPACITY,
        *,
        hold: int | None = None,
        device: str | torch.device = "auto",
        overflow: str = "overwrite",
        consumers: int = 1,
        consumer_timeout: float | None = None,
        convert: Mapping[str, Any] | None = None,
    ) -> None:
        spec = converting(Spec.parse(spec), convert)
        warn_of_missing_scale(spec, convert)
        settings = RingSettings.checked(spec, capacity, hold, device, overflow, consumers, consumer_timeout)
        self._stream = Stream(settings, Segment(settings, False, stored_spec(spec)))
        warm_up(spec, self._stream.store.device)
        self._check = check_for("", spec, converts=True)
        self._shared = Shared(self._stream)
        # Held for a whole push. The ledger's turn is not, so consumers go on during the copy.
        self._writing = Turn("this ring")
        self._decoders: dict[str, LocalDecoder] = {}
        forks.disown_in_children(self._shared)

    @property
    def spec(self) -> Spec:
        return self._stream.settings.spec

    @property
    def capacity(self) -> int:
        return self._stream.settings.capacity

    @property
    def device(self) -> torch.device:
        return torch.device(self._stream.store.device)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(capacity, *frame shape)`, with a ragged axis at its bound."""
        if len(self.spec.fields) > 1:
            raise ConfigError(f"a ring of several fields ({self.spec}) has no one shape. See ring.spec.fields.")
        return (self.capacity, *self.spec.fields[0].shape)

    def push(
        self,
        frame: Any,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        source: str = "",
        timeout: float | None = None,
    ) -> None:
        """Copies in one frame. The caller's buffer is free again on return."""
        stamp = time.time_ns() if stamp is None else labels.stamp(stamp)
        label = Label(labels.source(source), None, stamp, None if meta is None else labels.pack_meta(meta))
        if type(frame) is np.ndarray and self._stream.store.device == "cpu":
            return self._write([self._check.frame(frame, label)], timeout)
        with relaxed_if_torch_uses_cuda():
            self._write([self._check.frame(frame, label)], timeout)

    def push_encoded(
        self,
        packet: Any,
        encoding: str,
        *,
        stamp: int | None = None,
        meta: Mapping[Any, Any] | None = None,
        source: str = "",
        timeout: float | None = None,
    ) -> None:
        """As `Producer.push_encoded`, but it decodes on this thread, and raises `FrameError` for a damaged picture."""
        label = Label(labels.source(source), None, labels.stamp(stamp), labels.pack_meta(meta))
        data = packet_bytes(packet, encoding := encoding_named(encoding))
        check_takes_packets(self._check, source, encoding, len(data))
        self._check_open()
        decoder = self._decoder_of(source)
        with relaxed_if_torch_uses_cuda(), decoder.lock:
            frames, error = decoder.decode(encoding, data, label)
            self._write(frames, timeout)
        if error:
            raise error

    def extend(
        self,
        frames: Any,
        *,
        stamps: Any = None,
        meta: Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None = None,
        source: str = "",
        timeout: float | None = None,
    ) -> None:
        """Copies in any number of frames, stacked or in a list. If one is refused, none is written.

        `meta` is one dict for all the frames, or a list with one for each.
        """
        metas = packed_metas(meta)
        shared = labels.pack_meta(meta) if metas is None else None
        label = Label(labels.source(source), None, labels.stamps(stamps), shared)
        with relaxed_if_torch_uses_cuda():
            self._write(self._check.chunks(frames, label, metas), timeout)

    def consumer(self, batch_size: int = 1, **options: Any) -> Consumer:
        """Takes the options of `Consumer`."""
        return Consumer(LocalLink(self._shared), "", batch_size, **options)

    def sample(self, n: int, timeout: float | None = None) -> Batch:
        """As `Consumer.sample`."""
        return Sampler(LocalLink(self._shared), "", n, copy=True).get(timeout)

    def close(self) -> None:
        """Ends the stream: consumers get what is left, and their loops finish. Batches in hand stay valid."""
        if not self._shared.inherited:
            try:
                while self._decoders:  # They hold some pictures back, to put them in order.
                    decoder = self._decoders.popitem()[1]
                    if decoder.lock.acquire(timeout=_CLOSE_PATIENCE):
                        self._write_last_frames(decoder)
            finally:
                self._shared.run(self._shared.end)

    def __enter__(self) -> "Ring":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f'Ring("{self.spec}", capacity={self.capacity}, device="{self.device}")'

    def _decoder_of(self, source: str) -> LocalDecoder:
        if decoder := self._decoders.get(source):
            return decoder
        if len(self._decoders) >= _MAX_DECODERS:
            self._decoders.pop(next(iter(self._decoders)), None)
        target = Target("", self.spec)
        gpu = self.device.index if target.recipe.decoder == "nvdec" else None
        return self._decoders.setdefault(source, LocalDecoder(target, gpu))

    def _write_last_frames(self, decoder: LocalDecoder) -> None:
        try:
            with relaxed_if_torch_uses_cuda():
                if frames := decoder.drain():
                    self._write(frames, _CLOSE_PATIENCE)
        finally:
            decoder.lock.release()

    def _write(self, chunks: list[Chunk], timeout: float | None) -> None:
        until = deadline.NEVER if timeout is None else deadline.after(timeout)
        if self._shared.closed or self._shared.inherited:
            self._check_open()
        if self._stream.store.gpu_writer:
            _wait_for_makers(chunks)
        try:
            self._writing.run(until, self._abort, self._write_in_turn, chunks, until, timeout)
        except BaseException:
            with contextlib.suppress(Error):  # Now, since consumers may be waiting to hear of a frame.
                self._writing.run(0.0, self._abort, self._abort)
            raise

    def _write_in_turn(self, chunks: list[Chunk], until: float, timeout: float | None) -> None:
        shared, stream, written = self._shared, self._stream, 0
        places: list[tuple[Ticket, Chunk]] = []  # They go to a GPU together.
        for chunk in chunks:
            start = 0
            while start < chunk.count:
                if not (place := shared.run(self._reserve, chunk, start)):
                    self._fill_on_gpu(places)
                    if not (place := self._wait_for_room(chunk, start, until)):
                        raise Timeout(
                            f"the ring was still full after {timeout} s, with {written + start} of "
                            f"{sum(chunk.count for chunk in chunks)} frames written. A consumer is slow or absent."
                        )
                start += place[0].frames
                if not stream.store.gpu_writer:
                    stream.fill(*place)
                    shared.run(self._commit, *place)
                    continue
                places.append(place)
                if len(places) == FILLS_AT_ONCE or (place[0].frames == stream.longest_piece and not chunk.transform):
                    self._fill_on_gpu(places)
            written += start
        if places:
            self._fill_on_gpu(places)

    def _fill_on_gpu(self, places: list[tuple[Ticket, Chunk]]) -> None:
        if places and (writer := self._stream.store.gpu_writer):
            writer.run([functools.partial(self._stream.fill, *place) for place in places])
            while places:
                self._shared.run(self._commit, *places.pop(0))

    def _reserve(self, chunk: Chunk, start: int) -> tuple[Ticket, Chunk] | None:
        if self._shared.ended_leases or self._shared.abandoned:
            self._shared.collect()
        return self._stream.reserve(chunk, start, time.monotonic())

    def _commit(self, ticket: Ticket, piece: Chunk) -> None:
        if self._shared.closed:
            self._check_open()
        if events := self._stream.ledger.commit(ticket, piece.label, time.monotonic()):
            self._shared.deliver(events)
        if self._shared.observers:
            self._shared.wake_observers()

    def _abort(self) -> None:
        """All open tickets are those of the thread that has the turn to write."""
        ledger = self._stream.ledger
        if writer := self._stream.store.gpu_writer:
            writer.run([])  # It may still be filling them.
        for ticket in self._shared.run(list[Ticket], ledger.tickets):
            self._shared.run(ledger.abort, ticket)

    def _wait_for_room(self, chunk: Chunk, start: int, until: float) -> tuple[Ticket, Chunk] | None:
        shared, ledger = self._shared, self._stream.ledger

        def try_again() -> tuple[tuple[Ticket, Chunk] | None, float]:
            self._check_open()
            if ledger.time_out(time.monotonic()):
                shared.deliver(ledger.answer(time.monotonic()))
            return self._reserve(chunk, start), _LEASE_POLL if ledger.room(1) > 0 else _CONSUMER_POLL

        while True:
            place, pause = shared.run(try_again)
            if place or deadline.passed(until):
                return place
            shared.room.wait(deadline.left(until, pause))

    def _check_open(self) -> None:
        self._shared.check_owner()
        if self._shared.closed:
            raise ClosedError("the ring is closed, and takes no more frames.")


def _wait_for_makers(chunks: list[Chunk]) -> None:
    """The kernels that make a tensor are on the caller's stream. If the GPU's writer waited, so would all its rings."""
    for device in {array.device for chunk in chunks for array in chunk.arrays if getattr(array, "is_cuda", False)}:
        torch.cuda.current_stream(device).synchronize()
