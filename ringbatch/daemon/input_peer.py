"""A recorder that reads a stream's input. A thread of its own talks to it, so the loop only hands over references."""

import contextlib
import socket
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from ringbatch.daemon.history import DEFAULT_BYTES, Kept
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.protocol.input_messages import PAGE_LENGTH, InputWelcome, Page, Part, Piece, ReadInput
from ringbatch.protocol.messages import encode
from ringbatch.transform.conversion import Conversion, table_of
from ringbatch.transform.image import Image

_PAGE_BYTES = 1 << 20


class InputPeer:
    """New input waits here while there is room. Past that it is missed, and a video goes on at its next key frame."""

    def __init__(
        self,
        connection: socket.socket,
        spec: Spec,
        past: Iterator[Kept],
        videos: set[str | None],
        request: ReadInput,
        packets_only: bool,
    ) -> None:
        self._socket, self._spec, self._past, self._follows = connection, spec, past, request.follow
        self._until = request.until
        self._compressed = set(videos) if packets_only else None  # From these it takes all.
        self._unbroken = videos  # The sources whose next packet it can decode.
        self._broken: set[str | None] = set()
        self._awaited: frozenset[str] = frozenset()
        self._waiting: deque[tuple[Kept, int]] = deque()  # Each with the frames that its source lost before it.
        self._lost = Counter[str]()
        self._finished = False
        self._offered = self._missed = 0  # Only the loop changes these,
        self._taken = 0  # and only the thread this.

    def start(self, welcome: InputWelcome, on_gone: Callable[[], None]) -> None:
        threading.Thread(target=self._run, args=(welcome, on_gone), name="ringbatch recorder", daemon=True).start()

    def finish(self) -> None:
        self._finished = True

    def close(self) -> None:
        self._socket.close()

    def wants(self, item: Chunk | Packet) -> bool:
        if self._compressed is not None and isinstance(item, Packet):
            self._compressed.add(item.label.source)
        return self._follows and (self._compressed is None or item.label.source in self._compressed)

    def offer(self, kept: Kept, room: int) -> None:
        source, item = kept.video_source, kept.item
        if self._until is not None and kept.arrival > self._until:
            return
        fits = self._offered - self._taken < DEFAULT_BYTES + room
        if fits and (kept.key or source in self._unbroken):
            self._unbroken.add(source)
            self._offered += kept.size
            self._waiting.append((kept, self._lost.pop(item.label.source, 0) if self._lost else 0))
            if source in self._awaited:
                self._awaited -= {source}
            return
        if source is not None and source not in self._awaited:
            self._awaited |= {source}
        if not fits or source in self._broken:
            self._unbroken.discard(source)
            self._broken.add(source)
            self.miss(item)

    def miss(self, item: Chunk | Packet) -> None:
        count = item.shown if isinstance(item, Packet) else item.count
        self._missed += count
        self._lost[item.label.source] += count

    def _run(self, welcome: InputWelcome, on_gone: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(OSError), self._socket.makefile("wb") as output:
                self._socket.setblocking(True)
                self._socket.sendall(encode(welcome))
                in_past = True
                while self._socket.recv(1) and (in_past or not self._finished or self._waiting):
                    awaited = list(self._awaited)  # A source leaves it only once its key frame is waiting.
                    page = _page_of(((kept, 0) for kept in self._past) if in_past else self._new())
                    in_past &= bool(page)
                    described = [_described(kept, lost, self._spec) for kept, lost in page]
                    more = bool(self._waiting) or self._finished
                    head = encode(Page([piece for piece, _ in described], more, self._missed, awaited))
                    output.write(PAGE_LENGTH.pack(len(head)) + head)
                    output.writelines(buffer for _, buffers in described for buffer in buffers)
                    output.flush()
        finally:
            on_gone()

    def _new(self) -> Iterator[tuple[Kept, int]]:
        while self._waiting:
            self._taken += self._waiting[0][0].size
            yield self._waiting.popleft()


def _page_of(source: Iterator[tuple[Kept, int]]) -> list[tuple[Kept, int]]:
    page, size = [], 0
    while size < _PAGE_BYTES and (pair := next(source, None)):
        page.append(pair)
        size += pair[0].size
    return page


def _described(kept: Kept, lost: int, spec: Spec) -> tuple[Piece, list[Any]]:
    item = kept.item
    if isinstance(item, Packet):
        parts = [Part("uint8", [len(item.data)])]
        piece = Piece(kept.arrival, lost, item.label, parts, encoding=item.encoding, key=item.key, shown=item.shown)
        return piece, [item.data]
    parts, buffers = [], list[Any]()
    for array in item.arrays:
        if isinstance(array, Image):
            parts.append(Part("uint8", [array.nbytes], array.describe()))
            buffers += array.planes
        else:
            parts.append(Part(array.dtype.name, list(array.shape)))
            buffers.append(array)
    piece = Piece(kept.arrival, lost, item.label, parts, item.count, item.bounds, not item.transform)
    if isinstance(item.transform, Conversion) and item.transform.spec != spec:
        piece.convert = table_of(item.transform.spec)
    return piece, buffers
